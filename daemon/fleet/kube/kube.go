// Package kube is a fleet's view of Kubernetes, from inside a pod. It trusts the API server.
//
// It uses the dynamic client, with types of its own for the few fields that it reads, so that the
// daemon need not carry the types of every resource.
package kube

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"sync"

	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"

	"github.com/bulkhead-vm/bulkhead/daemon/fleet"
)

const (
	namespaceFile = "/var/run/secrets/kubernetes.io/serviceaccount/namespace"
	// peerPort names the port of the workers' Service.
	peerPort = "peers"
)

var (
	endpointSlices = schema.GroupVersionResource{Group: "discovery.k8s.io", Version: "v1", Resource: "endpointslices"}
	leases         = schema.GroupVersionResource{Group: "coordination.k8s.io", Version: "v1", Resource: "leases"}
	serviceCIDRs   = schema.GroupVersionResource{Group: "networking.k8s.io", Version: "v1", Resource: "servicecidrs"}
	nodes          = schema.GroupVersionResource{Version: "v1", Resource: "nodes"}
	pods           = schema.GroupVersionResource{Version: "v1", Resource: "pods"}
)

// Cluster implements [fleet.Cluster].
type Cluster struct {
	// renewals has a budget of requests of its own, which no client of the daemon can use up.
	client, renewals        dynamic.Interface
	namespace, service, pod string
	// own is the name of the worker in this pod.
	own string
	log *slog.Logger
}

// Open takes the name of the workers' headless Service, and for a worker its own pod's name and UID.
func Open(service, pod, podUID string, log *slog.Logger) (*Cluster, error) {
	config, err := rest.InClusterConfig()
	if errors.Is(err, rest.ErrNotInCluster) {
		return nil, errors.New("a fleet's routers and workers run in pods, which the chart in deploy/helm/bulkhead makes")
	} else if err != nil {
		return nil, fmt.Errorf("the pod's service account: %w", err)
	}
	namespace, err := os.ReadFile(namespaceFile)
	if err != nil {
		return nil, err
	}
	config.UserAgent, config.QPS, config.Burst = "bulkhead", 20, 50
	c := &Cluster{namespace: strings.TrimSpace(string(namespace)), service: service, pod: pod, own: fleet.WorkerName(podUID), log: log}
	if c.client, err = dynamic.NewForConfig(config); err != nil {
		return nil, err
	}
	c.renewals, err = dynamic.NewForConfig(config)
	return c, err
}

type endpointSlice struct {
	Ports []struct {
		Name string `json:"name"`
		Port int    `json:"port"`
	} `json:"ports"`
	Endpoints []struct {
		Addresses  []string `json:"addresses"`
		Conditions struct {
			Ready       bool `json:"ready"`
			Terminating bool `json:"terminating"`
		} `json:"conditions"`
		TargetRef struct {
			UID string `json:"uid"`
		} `json:"targetRef"`
	} `json:"endpoints"`
}

func (s endpointSlice) members() (all []fleet.Member) {
	for _, port := range s.Ports {
		for _, e := range s.Endpoints {
			if port.Name == peerPort && len(e.Addresses) > 0 && e.TargetRef.UID != "" {
				all = append(all, fleet.Member{
					Name: fleet.WorkerName(e.TargetRef.UID), Address: net.JoinHostPort(e.Addresses[0], strconv.Itoa(port.Port)),
					Ready: e.Conditions.Ready, Terminating: e.Conditions.Terminating,
				})
			}
		}
	}
	return all
}

func (s endpointSlice) ranges() (all []netip.Prefix) {
	for _, e := range s.Endpoints {
		all = append(all, parseRanges(e.Addresses...)...)
	}
	return all
}

func (c *Cluster) workers() source {
	return source{c.client.Resource(endpointSlices).Namespace(c.namespace), meta.ListOptions{LabelSelector: "kubernetes.io/service-name=" + c.service}, "the workers"}
}

// FollowMembers implements [fleet.Cluster].
func (c *Cluster) FollowMembers(ctx context.Context, report func([]fleet.Member)) {
	follow(ctx, c.log, c.workers(), endpointSlice.members, report)
}

// ranged has the fields of a Node and of a ServiceCIDR that hold addresses.
type ranged struct {
	Spec struct {
		PodCIDRs []string `json:"podCIDRs"`
		CIDRs    []string `json:"cidrs"`
	} `json:"spec"`
	Status struct {
		Addresses []struct {
			Address string `json:"address"`
		} `json:"addresses"`
	} `json:"status"`
}

func (r ranged) ranges() []netip.Prefix {
	all := parseRanges(append(r.Spec.PodCIDRs, r.Spec.CIDRs...)...)
	for _, a := range r.Status.Addresses {
		all = append(all, parseRanges(a.Address)...)
	}
	return all
}

// parseRanges leaves out host names.
func parseRanges(texts ...string) (all []netip.Prefix) {
	for _, text := range texts {
		if a, err := netip.ParseAddr(text); err == nil {
			all = append(all, netip.PrefixFrom(a, a.BitLen()))
		} else if prefix, err := netip.ParsePrefix(text); err == nil {
			all = append(all, prefix)
		}
	}
	return all
}

// FollowAddresses implements [fleet.Cluster]. It reports nothing until it has read every kind.
func (c *Cluster) FollowAddresses(ctx context.Context, report func([]netip.Prefix)) {
	apiServer := source{c.client.Resource(endpointSlices).Namespace(meta.NamespaceDefault), meta.ListOptions{FieldSelector: "metadata.name=kubernetes"}, "the API server's addresses"}
	const kinds = 4
	var mu sync.Mutex
	parts := map[int][]netip.Prefix{}
	part := func(kind int) func([]netip.Prefix) {
		return func(ranges []netip.Prefix) {
			mu.Lock()
			defer mu.Unlock()
			if parts[kind] = ranges; len(parts) < kinds {
				return
			}
			all := parseRanges(os.Getenv("KUBERNETES_SERVICE_HOST"))
			for _, ranges := range parts {
				all = append(all, ranges...)
			}
			report(all)
		}
	}
	var following sync.WaitGroup
	following.Go(func() {
		follow(ctx, c.log, source{resource: c.client.Resource(nodes), what: "the nodes"}, ranged.ranges, part(0))
	})
	following.Go(func() {
		follow(ctx, c.log, source{resource: c.client.Resource(serviceCIDRs), what: "the services' ranges"}, ranged.ranges, part(1))
	})
	following.Go(func() { follow(ctx, c.log, apiServer, endpointSlice.ranges, part(2)) })
	following.Go(func() { follow(ctx, c.log, c.workers(), endpointSlice.ranges, part(3)) })
	following.Wait()
}

// SetCost goes through the pod's status, which can change an annotation and not, say, the image.
func (c *Cluster) SetCost(ctx context.Context, cost int) error {
	patch := fmt.Appendf(nil, `{"metadata":{"annotations":{"controller.kubernetes.io/pod-deletion-cost":"%d"}}}`, cost)
	_, err := c.client.Resource(pods).Namespace(c.namespace).Patch(ctx, c.pod, types.MergePatchType, patch, meta.PatchOptions{}, "status")
	return err
}
