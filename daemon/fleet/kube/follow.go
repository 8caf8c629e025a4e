package kube

import (
	"context"
	"log/slog"
	"maps"
	"math/rand/v2"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/dynamic"

	"github.com/bulkhead-vm/bulkhead/daemon/fleet"
)

const (
	listTime    = time.Minute
	watchTime   = 10 * time.Minute
	longestWait = 10 * time.Second
)

// source is some objects of one kind.
type source struct {
	resource dynamic.ResourceInterface
	options  meta.ListOptions
	what     string
}

// follower keeps only what extract takes from each object.
type follower[Object any, Item comparable] struct {
	source
	extract func(Object) []Item
	report  func([]Item)
	items   map[string][]Item
}

// follow reports the items of all the objects, and again whenever they change, until ctx ends.
func follow[Object any, Item comparable](ctx context.Context, log *slog.Logger, from source, extract func(Object) []Item, report func([]Item)) {
	f := &follower[Object, Item]{source: from, extract: extract, report: report}
	for wait := time.Duration(0); fleet.Sleep(ctx, wait/2+rand.N(wait/2+1)); {
		version, err := f.list(ctx)
		if apierrors.IsNotFound(err) {
			report(nil) // this cluster has no such kind
			wait = watchTime
			continue
		}
		if err == nil {
			wait = 0
		}
		for err == nil && ctx.Err() == nil {
			version, err = f.watch(ctx, version)
		}
		if ctx.Err() == nil && !apierrors.IsResourceExpired(err) {
			log.Warn("could not follow "+from.what, "error", err)
		}
		wait = min(max(2*wait, time.Second), longestWait)
	}
}

func (f *follower[Object, Item]) list(ctx context.Context) (version string, err error) {
	ctx, cancel := context.WithTimeout(ctx, listTime)
	defer cancel()
	list, err := f.resource.List(ctx, f.options)
	if err != nil {
		return "", err
	}
	f.items = map[string][]Item{}
	for i := range list.Items {
		if _, err := f.take(&list.Items[i]); err != nil {
			return "", err
		}
	}
	f.reportAll()
	return list.GetResourceVersion(), nil
}

func (f *follower[Object, Item]) take(raw *unstructured.Unstructured) (changed bool, err error) {
	var object Object
	if err := runtime.DefaultUnstructuredConverter.FromUnstructured(raw.Object, &object); err != nil {
		return false, err
	}
	items := f.extract(object)
	changed = !slices.Equal(items, f.items[raw.GetName()])
	f.items[raw.GetName()] = items
	return changed, nil
}

func (f *follower[Object, Item]) reportAll() {
	var all []Item
	for _, name := range slices.Sorted(maps.Keys(f.items)) {
		all = append(all, f.items[name]...)
	}
	f.report(all)
}

// watch returns the version to go on from, once the server has ended the watch.
func (f *follower[Object, Item]) watch(ctx context.Context, version string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, watchTime+listTime)
	defer cancel()
	options := f.options
	options.ResourceVersion, options.AllowWatchBookmarks, options.TimeoutSeconds = version, true, new(int64(watchTime/time.Second))
	watcher, err := f.resource.Watch(ctx, options)
	if err != nil {
		return "", err
	}
	defer watcher.Stop()
	began := time.Now()
	for event := range watcher.ResultChan() {
		raw, ok := event.Object.(*unstructured.Unstructured)
		if !ok || event.Type == watch.Error {
			return "", apierrors.FromObject(event.Object)
		}
		version = raw.GetResourceVersion()
		changed := event.Type == watch.Deleted
		if changed {
			delete(f.items, raw.GetName())
		} else if event.Type != watch.Bookmark {
			if changed, err = f.take(raw); err != nil {
				return "", err
			}
		}
		if changed {
			f.reportAll()
		}
	}
	// The client gives an empty watch for a connection that fails.
	fleet.Sleep(ctx, time.Second-time.Since(began))
	return version, nil
}
