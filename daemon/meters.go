package daemon

import (
	"net/http"
	"strconv"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/sys/boottime"
)

// meters are the Prometheus metrics. No label takes its value from a request.
type meters struct {
	handler                   http.Handler
	requests, events, network *prometheus.CounterVec
	seconds                   *prometheus.HistogramVec
	// These are a worker's.
	moves  *prometheus.CounterVec
	losses prometheus.Counter
}

func newMeters(s *Server) *meters {
	counter := func(name, help string, labels ...string) *prometheus.CounterVec {
		return prometheus.NewCounterVec(prometheus.CounterOpts{Namespace: "bulkhead", Name: name, Help: help}, labels)
	}
	m := &meters{
		requests: counter("requests_total", "Requests that have been answered.", "route", "status"),
		events:   counter("sandbox_events_total", "Changes in sandboxes' lives.", "kind"),
		network:  counter("network_events_total", "Records of the network's audit.", "allowed"),
		seconds: prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Namespace: "bulkhead", Name: "request_seconds", Help: "How long requests took, streams included.", Buckets: prometheus.ExponentialBuckets(0.001, 4, 9),
		}, []string{"route"}),
	}
	m.moves = counter("worker_moves_total", "Steps in moving sandboxes to other workers.", "result")
	m.losses = prometheus.NewCounter(prometheus.CounterOpts{Name: "bulkhead_worker_losses_total", Help: "Other workers that this one has given up for lost."})
	registry := prometheus.NewRegistry()
	if s.config.Worker != nil {
		registry.MustRegister(m.moves, m.losses)
	}
	registry.MustRegister(m.requests, m.events, m.network, m.seconds, census{s},
		collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	m.handler = promhttp.HandlerFor(registry, promhttp.HandlerOpts{})
	return m
}

func (m *meters) countRequest(route string, status int, took time.Duration) {
	text := strconv.Itoa(status)
	if route == "ingress" {
		text = text[:1] + "xx" // a guest picks it
	}
	m.requests.WithLabelValues(route, text).Inc()
	m.seconds.WithLabelValues(route).Observe(took.Seconds())
}

func (m *meters) countNetwork(allowed bool) {
	m.network.WithLabelValues(strconv.FormatBool(allowed)).Inc()
}

// census counts the sandboxes at each scrape.
type census struct{ *Server }

// Describe says nothing, since it is called before there is an engine to count.
func (census) Describe(chan<- *prometheus.Desc) {}

func (c census) Collect(metrics chan<- prometheus.Metric) {
	gauge := func(name, help string, value int64, labels prometheus.Labels) {
		metrics <- prometheus.MustNewConstMetric(prometheus.NewDesc("bulkhead_"+name, help, nil, labels), prometheus.GaugeValue, float64(value))
	}
	counts := map[api.State]int64{}
	var promised, used, held int64
	for _, b := range c.all() {
		state := b.State()
		counts[state]++
		if state == api.Running || state == api.Paused {
			usage, _ := b.Usage() // there is none without cgroups
			promised, used = promised+b.load.memory, used+int64(usage.Memory)
			if b.Info().Held {
				held++
			}
		}
	}
	for _, state := range []api.State{api.Running, api.Paused, api.Suspended, api.Ended} {
		gauge("sandboxes", "Sandboxes in each state.", counts[state], prometheus.Labels{"state": string(state)})
	}
	gauge("sandboxes_held", "Sandboxes that wait for room on the host's disk.", held, nil)
	gauge("sandboxes_limit", "The most that may be running or paused.", c.config.Engine.MaxSandboxes, nil)
	gauge("guest_memory_bytes", "The memory of the guests that are running or paused.", promised, nil)
	gauge("guest_memory_limit_bytes", "The most that it may be.", c.config.Engine.MaxMemory, nil)
	gauge("host_memory_bytes", "The host memory that their cgroups are charged for.", used, nil)
	if c.worker != nil {
		c.worker.measure(func(name, help string, value float64) {
			metrics <- prometheus.MustNewConstMetric(prometheus.NewDesc("bulkhead_worker_"+name, help, nil, nil), prometheus.GaugeValue, value)
		})
	}
}

func (w *worker) measure(gauge func(name, help string, value float64)) {
	load, _ := w.load()
	_, until, _ := w.holder.Term()
	var oldest time.Duration
	for _, b := range w.server.all() {
		if info := b.Info(); info.State == api.Running && !info.Checkpointed.IsZero() {
			oldest = max(oldest, time.Since(info.Checkpointed))
		}
	}
	gauge("load", "The share of its tightest limit that is taken.", load)
	gauge("lease_seconds", "How long its lease has left.", max(until-boottime.Now(), 0).Seconds())
	gauge("checkpoint_age_seconds", "The most that a sandbox which asked for recovery would now go back.", oldest.Seconds())
}

// Monitor returns a handler that serves only the metrics and the health checks, to anyone.
func (s *Server) Monitor() http.Handler {
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", s.meters.handler)
	mux.Handle("GET /healthz", s.mux)
	mux.Handle("GET /readyz", s.mux)
	return mux
}

func (s *Server) serveMetrics(c *call) error {
	s.meters.handler.ServeHTTP(c.w, c.r)
	return nil
}
