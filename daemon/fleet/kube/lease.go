package kube

import (
	"context"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"

	"github.com/bulkhead-vm/bulkhead/daemon/fleet"
)

// labelFleet has the name of the workers' Service.
const labelFleet = "bulkhead-fleet"

func (c *Cluster) leasesFor(worker string) dynamic.ResourceInterface {
	if worker == c.own {
		return c.renewals.Resource(leases).Namespace(c.namespace)
	}
	return c.client.Resource(leases).Namespace(c.namespace)
}

func (c *Cluster) leaseName(worker string) string { return c.service + "-" + worker }

func (c *Cluster) readLease(raw *unstructured.Unstructured, err error) (fleet.Lease, error) {
	switch {
	case apierrors.IsNotFound(err):
		return fleet.Lease{}, fleet.ErrNoLease
	case apierrors.IsConflict(err), apierrors.IsAlreadyExists(err):
		return fleet.Lease{}, fleet.ErrConflict
	case err != nil || raw == nil:
		return fleet.Lease{}, err
	}
	// The server has checked these fields' types.
	term, _, _ := unstructured.NestedString(raw.Object, "spec", "holderIdentity")
	seconds, _, _ := unstructured.NestedInt64(raw.Object, "spec", "leaseDurationSeconds")
	return fleet.Lease{
		Worker: strings.TrimPrefix(raw.GetName(), c.leaseName("")), Term: term, Duration: time.Duration(seconds) * time.Second, Version: raw.GetResourceVersion(),
	}, nil
}

// Lease implements [fleet.Cluster].
func (c *Cluster) Lease(ctx context.Context, worker string) (fleet.Lease, error) {
	return c.readLease(c.leasesFor(worker).Get(ctx, c.leaseName(worker), meta.GetOptions{}))
}

// Leases implements [fleet.Cluster].
func (c *Cluster) Leases(ctx context.Context) (all []fleet.Lease, err error) {
	list, err := c.leasesFor(c.own).List(ctx, meta.ListOptions{LabelSelector: labelFleet + "=" + c.service})
	if err != nil {
		return nil, err
	}
	for i := range list.Items {
		lease, _ := c.readLease(&list.Items[i], nil) // it is given no error
		all = append(all, lease)
	}
	return all, nil
}

// PutLease implements [fleet.Cluster].
func (c *Cluster) PutLease(ctx context.Context, lease fleet.Lease) (fleet.Lease, error) {
	raw := &unstructured.Unstructured{Object: map[string]any{
		"apiVersion": leases.GroupVersion().String(), "kind": "Lease",
		"spec": map[string]any{
			"holderIdentity": lease.Term, "leaseDurationSeconds": int64((lease.Duration + time.Second - 1) / time.Second),
			"renewTime": time.Now().UTC().Format(meta.RFC3339Micro),
		},
	}}
	raw.SetName(c.leaseName(lease.Worker))
	raw.SetLabels(map[string]string{labelFleet: c.service})
	if lease.Version == "" {
		return c.readLease(c.leasesFor(lease.Worker).Create(ctx, raw, meta.CreateOptions{}))
	}
	// An update of a Lease that is gone would make it anew, and so bring back a term that was ended. A patch cannot.
	raw.SetResourceVersion(lease.Version)
	patch, err := raw.MarshalJSON()
	if err != nil {
		return fleet.Lease{}, err
	}
	return c.readLease(c.leasesFor(lease.Worker).Patch(ctx, raw.GetName(), types.MergePatchType, patch, meta.PatchOptions{}))
}

// RemoveLease implements [fleet.Cluster].
func (c *Cluster) RemoveLease(ctx context.Context, lease fleet.Lease) error {
	options := meta.DeleteOptions{Preconditions: &meta.Preconditions{ResourceVersion: &lease.Version}}
	_, err := c.readLease(nil, c.leasesFor(lease.Worker).Delete(ctx, c.leaseName(lease.Worker), options))
	return err
}
