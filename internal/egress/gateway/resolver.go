package gateway

import (
	"cmp"
	"context"
	"errors"
	"iter"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"
)

const (
	// hostFilesLife and serverTimeout are as in package net.
	hostFilesLife = 5 * time.Second
	serverTimeout = 5 * time.Second
	maxServers    = 3
)

// hostResolver resolves as the host does. Package net would read the host's files, and the
// jail has none, so they come from the engine.
type hostResolver struct {
	files func(context.Context) (HostFiles, error)
	// port is that of the name servers. The default is 53.
	port uint16

	mu     sync.Mutex
	read   time.Time
	latest HostFiles
	parsed *hostSettings
}

type hostSettings struct {
	hosts   map[string][]netip.Addr
	servers []netip.Addr
	search  []string
}

func parseHostFiles(files HostFiles) *hostSettings {
	s := &hostSettings{hosts: map[string][]netip.Addr{}}
	for key, values := range entries(files.Hosts) {
		if addr, err := netip.ParseAddr(key); err == nil {
			for _, name := range values {
				name = strings.ToLower(strings.TrimSuffix(name, "."))
				s.hosts[name] = append(s.hosts[name], addr)
			}
		}
	}
	for key, values := range entries(files.Resolvers) {
		if key == "search" || key == "domain" {
			s.search = values
		} else if addr, err := netip.ParseAddr(values[0]); key == "nameserver" && err == nil && len(s.servers) < maxServers {
			s.servers = append(s.servers, addr)
		}
	}
	if s.servers == nil {
		s.servers = []netip.Addr{netip.AddrFrom4([4]byte{127, 0, 0, 1})}
	}
	return s
}

// entries yields the first word of each line, and the rest, of which there is at least one.
func entries(text string) iter.Seq2[string, []string] {
	return func(yield func(string, []string) bool) {
		for line := range strings.Lines(text) {
			line, _, _ = strings.Cut(line, "#")
			if words := strings.Fields(line); len(words) > 1 && !yield(words[0], words[1:]) {
				return
			}
		}
	}
}

func (r *hostResolver) settings(ctx context.Context) (*hostSettings, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.parsed != nil && time.Since(r.read) < hostFilesLife {
		return r.parsed, nil
	}
	files, err := r.files(ctx)
	if err != nil {
		return nil, err
	}
	if r.parsed == nil || files != r.latest {
		r.parsed = parseHostFiles(files)
	}
	r.latest, r.read = files, time.Now()
	return r.parsed, nil
}

// LookupNetIP adds the search domains only to a name that does not end in a dot.
func (r *hostResolver) LookupNetIP(ctx context.Context, network, name string) (addrs []netip.Addr, err error) {
	s, err := r.settings(ctx)
	if err != nil {
		return nil, err
	}
	bare, rooted := strings.CutSuffix(name, ".")
	if known := s.hosts[bare]; known != nil {
		return known, nil
	}
	var queries []string
	if !rooted {
		for _, domain := range s.search {
			queries = append(queries, bare+"."+strings.TrimSuffix(domain, ".")+".")
		}
	}
	for _, query := range append(queries, bare+".") {
		err = r.ask(ctx, func(ctx context.Context, server *net.Resolver) (err error) {
			addrs, err = server.LookupNetIP(ctx, network, query)
			return err
		})
		if err == nil {
			break
		}
	}
	return addrs, err
}

// LookupSRV takes a name that ends in a dot.
func (r *hostResolver) LookupSRV(ctx context.Context, service, proto, name string) (cname string, records []*net.SRV, err error) {
	err = r.ask(ctx, func(ctx context.Context, server *net.Resolver) (err error) {
		cname, records, err = server.LookupSRV(ctx, service, proto, name)
		return err
	})
	return cname, records, err
}

// LookupTXT takes a name that ends in a dot.
func (r *hostResolver) LookupTXT(ctx context.Context, name string) (records []string, err error) {
	err = r.ask(ctx, func(ctx context.Context, server *net.Resolver) (err error) {
		records, err = server.LookupTXT(ctx, name)
		return err
	})
	return records, err
}

// ask tries each server, and then each again, until one has an answer.
func (r *hostResolver) ask(ctx context.Context, lookup func(context.Context, *net.Resolver) error) error {
	s, err := r.settings(ctx)
	if err != nil {
		return err
	}
	for _, server := range slices.Concat(s.servers, s.servers) {
		address := netip.AddrPortFrom(server, cmp.Or(r.port, dnsPort)).String()
		resolver := &net.Resolver{PreferGo: true, Dial: func(ctx context.Context, network, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, network, address)
		}}
		attempt, cancel := context.WithTimeout(ctx, serverTimeout)
		err = lookup(attempt, resolver)
		cancel()
		failure, failed := errors.AsType[*net.DNSError](err)
		if !failed {
			break
		}
		failure.Server = address
		if failure.IsNotFound || ctx.Err() != nil {
			break
		}
	}
	return err
}
