package cli

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"sync"

	"github.com/spf13/pflag"

	"github.com/bulkhead-vm/bulkhead"
)

const (
	maxRootCABytes = 4 << 20
	// maxDenialLines keeps the command's own last words on the screen.
	maxDenialLines = 20
)

// NetworkFlags describe a sandbox's policy.
type NetworkFlags struct {
	allow, deny, files   []string
	secrets, secretFiles []string
}

func (f *NetworkFlags) registerRules(flags *pflag.FlagSet) {
	flags.StringArrayVar(&f.allow, "allow", nil, "let the sandbox reach what `rule` names, such as example.com")
	flags.StringArrayVar(&f.deny, "deny", nil, "refuse what `rule` names, whatever is allowed")
	flags.StringArrayVar(&f.files, "policy", nil, "read rules from this `file`")
}

// RegisterCeiling adds the flags that bound what a daemon's keys may ask for.
func (f *NetworkFlags) RegisterCeiling(flags *pflag.FlagSet) {
	flags.StringArrayVar(&f.allow, "allow", nil, "let keys' sandboxes reach what `rule` names, such as public")
	flags.StringArrayVar(&f.deny, "deny", nil, "refuse them what `rule` names, whatever is allowed")
	flags.StringArrayVar(&f.files, "policy", nil, "read those rules from this `file`")
}

func (f *NetworkFlags) register(flags *pflag.FlagSet) {
	f.registerRules(flags)
	flags.StringArrayVar(&f.secrets, "secret", nil, "put $NAME in requests to a host, unseen by the guest, as `NAME@HOST`")
	flags.StringArrayVar(&f.secretFiles, "secret-file", nil, "read a secret's value from a file, as `NAME:FILE`")
}

// Policy returns nil if no flag asks for a network.
func (f *NetworkFlags) Policy() (*bulkhead.Policy, error) {
	if len(f.allow)+len(f.deny)+len(f.files)+len(f.secrets)+len(f.secretFiles) == 0 {
		return nil, nil
	}
	var p bulkhead.Policy
	for _, name := range f.files {
		rules, err := readPolicy(name)
		if err != nil {
			return nil, fmt.Errorf("--policy: %w", err)
		}
		p.Allow, p.Deny = append(p.Allow, rules.Allow...), append(p.Deny, rules.Deny...)
	}
	for _, text := range f.allow {
		rule, err := bulkhead.ParseAllow(text)
		if err != nil {
			return nil, fmt.Errorf("--allow: %w", err)
		}
		p.Allow = append(p.Allow, rule)
	}
	for _, text := range f.deny {
		rule, err := bulkhead.ParseDeny(text)
		if err != nil {
			return nil, fmt.Errorf("--deny: %w", err)
		}
		p.Deny = append(p.Deny, rule)
	}
	var err error
	if p.Secrets, err = parseSecrets(f.secrets, f.secretFiles); err != nil {
		return nil, err
	}
	if len(p.Secrets) > 0 && len(p.Allow) == 0 {
		return nil, errors.New("--secret opens no host; add --allow or --policy")
	}
	return &p, nil
}

func readPolicy(name string) (bulkhead.Policy, error) {
	file, err := os.Open(name)
	if err != nil {
		return bulkhead.Policy{}, err
	}
	defer file.Close()
	return bulkhead.ParsePolicy(name, file)
}

// readUpTo reads a file that must not be longer than limit.
func readUpTo(name string, limit int) ([]byte, error) {
	file, err := os.Open(name)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, int64(limit)+1))
	if len(data) > limit {
		return nil, fmt.Errorf("%s is longer than %d bytes", name, limit)
	}
	return data, err
}

// registerUpstreamFlags adds the flags that upstreamConfig reads.
func registerUpstreamFlags(flags *pflag.FlagSet) {
	flags.String("proxy", "", "send sandboxes' traffic through the HTTP proxy at this `URL` (default $BULKHEAD_PROXY)")
	flags.Bool("proxy-by-name", false, "give the proxy names, in place of checked addresses")
	flags.StringArray("root-ca", nil, "also trust servers that the certificates in this PEM `file` vouch for")
}

func upstreamConfig(flags *pflag.FlagSet) (u bulkhead.Upstream, err error) {
	if u.Proxy, _ = flags.GetString("proxy"); u.Proxy == "" && flags.Changed("proxy") {
		return u, errors.New("--proxy needs a URL")
	}
	// Unlike a flag, the environment keeps a password from other users.
	u.Proxy = cmp.Or(u.Proxy, os.Getenv("BULKHEAD_PROXY"))
	u.ProxyByName, _ = flags.GetBool("proxy-by-name")
	files, _ := flags.GetStringArray("root-ca")
	for _, name := range files {
		pem, err := readUpTo(name, maxRootCABytes)
		if err != nil {
			return u, fmt.Errorf("--root-ca: %w", err)
		}
		u.RootCAs = append(append(u.RootCAs, pem...), '\n')
	}
	return u, nil
}

// auditLog appends the network's events to a file, as a line of JSON each.
type auditLog struct {
	mu   sync.Mutex
	file *os.File
	err  error // the first
	lost int   // events since the last that was written
	log  *slog.Logger
}

// RegisterAuditFlag adds the flag that OpenAudit reads.
func RegisterAuditFlag(flags *pflag.FlagSet) {
	flags.String("audit", "", "append the network's events to this `file`, as JSON lines")
}

// OpenAudit sets *events if the flag asks for a log. Call finish once the engine
// is closed: it reports any event that could not be written.
func OpenAudit(flags *pflag.FlagSet, events *func(bulkhead.Event), logger *slog.Logger) (finish func() error, err error) {
	if !flags.Changed("audit") {
		return func() error { return nil }, nil
	}
	name, _ := flags.GetString("audit")
	file, err := os.OpenFile(name, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	if err != nil {
		return nil, fmt.Errorf("--audit: %w", err)
	}
	log := &auditLog{file: file, log: logger}
	*events = log.write
	return log.close, nil
}

func (l *auditLog) write(e bulkhead.Event) {
	l.mu.Lock()
	defer l.mu.Unlock()
	// An event is one write, so that several processes can share the file.
	err := json.NewEncoder(l.file).Encode(e)
	switch {
	case err != nil:
		l.lost++
		if l.lost == 1 {
			l.log.Error("the audit log cannot be written, and is losing events", "error", err)
		}
		l.err = cmp.Or(l.err, err)
	case l.lost > 0:
		l.log.Warn("the audit log is being written again", "lost", l.lost)
		l.lost = 0
	}
}

func (l *auditLog) close() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if err := cmp.Or(l.err, l.file.Close()); err != nil {
		return fmt.Errorf("the audit log is incomplete: %w", err)
	}
	return nil
}

func reportDenials(w io.Writer, denials []bulkhead.Denial) {
	shown := denials[:min(len(denials), maxDenialLines)]
	for _, d := range shown {
		fmt.Fprintln(w, "bulkhead: denied:", d)
	}
	if rest := len(denials) - len(shown); rest > 0 {
		fmt.Fprintf(w, "bulkhead: denied: at least %d more, which --audit would record\n", rest)
	}
}
