package router

import (
	"net/http"
	"strconv"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/bulkhead-vm/bulkhead/daemon/fleet"
)

// meters are the Prometheus metrics. No label takes its value from a request.
type meters struct {
	handler           http.Handler
	requests, retries *prometheus.CounterVec
	seconds           *prometheus.HistogramVec
	held              prometheus.Gauge
}

func newMeters(peers *fleet.Peers) *meters {
	const prefix = "bulkhead_router"
	m := &meters{
		requests: prometheus.NewCounterVec(prometheus.CounterOpts{Namespace: prefix, Name: "requests_total", Help: "Requests that have been answered."}, []string{"kind", "status"}),
		retries:  prometheus.NewCounterVec(prometheus.CounterOpts{Namespace: prefix, Name: "retries_total", Help: "Tries that did not serve a request."}, []string{"cause"}),
		held:     prometheus.NewGauge(prometheus.GaugeOpts{Namespace: prefix, Name: "requests_held", Help: "Requests that wait for a worker."}),
		seconds: prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Namespace: prefix, Name: "request_seconds", Help: "How long requests took, streams included.", Buckets: prometheus.ExponentialBuckets(0.001, 4, 9),
		}, []string{"kind"}),
	}
	registry := prometheus.NewRegistry()
	registry.MustRegister(m.requests, m.retries, m.held, m.seconds, collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	for _, state := range []string{"ready", "unready", "draining", "down"} {
		options := prometheus.GaugeOpts{Namespace: prefix, Name: "workers", Help: "Workers in each state.", ConstLabels: prometheus.Labels{"state": state}}
		registry.MustRegister(prometheus.NewGaugeFunc(options, func() (count float64) {
			all, _ := peers.All()
			for _, p := range all {
				if stateOf(p.State()) == state {
					count++
				}
			}
			return count
		}))
	}
	m.handler = promhttp.HandlerFor(registry, promhttp.HandlerOpts{})
	return m
}

func stateOf(s fleet.State) string {
	switch {
	case s.Down:
		return "down"
	case s.Draining || s.Terminating:
		return "draining"
	case s.Ready:
		return "ready"
	}
	return "unready"
}

// count keeps only a status's class, since a guest may pick it.
func (m *meters) count(kind string, status int, took time.Duration) {
	m.requests.WithLabelValues(kind, strconv.Itoa(status/100)+"xx").Inc()
	m.seconds.WithLabelValues(kind).Observe(took.Seconds())
}
