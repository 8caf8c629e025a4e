// Package tracing makes the OpenTelemetry spans of routers and daemons. No span has a path, a query or a
// command in it, since those may hold secrets.
package tracing

import (
	"context"
	"net/http"
	"sync"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"

	"github.com/bulkhead-vm/bulkhead/internal/engine/phase"
)

// maxPhases bounds the spans of one request, such as a fork of a thousand.
const maxPhases = 64

// Serve begins the span of a request, under any that its client named, and gives each phase of the
// engine's work a span below it. With a nil tracer it does nothing.
func Serve(tracer trace.Tracer, r *http.Request, name string) (_ *http.Request, end func(status int, sandbox string)) {
	if tracer == nil {
		return r, func(int, string) {}
	}
	ctx := propagation.TraceContext{}.Extract(r.Context(), propagation.HeaderCarrier(r.Header))
	ctx, span := tracer.Start(ctx, name, trace.WithSpanKind(trace.SpanKindServer))
	if span.IsRecording() {
		ctx = phase.Listen(ctx, (&phases{tracer: tracer, parent: ctx, last: time.Now()}).ended)
	}
	return r.WithContext(ctx), func(status int, sandbox string) {
		span.SetAttributes(attribute.Int("http.response.status_code", status))
		if sandbox != "" {
			span.SetAttributes(attribute.String("bulkhead.sandbox", sandbox))
		}
		if status >= http.StatusInternalServerError {
			span.SetStatus(codes.Error, "")
		}
		span.End()
	}
}

// Pass makes the span of r's context the parent of the next server's.
func Pass(r *http.Request) {
	propagation.TraceContext{}.Inject(r.Context(), propagation.HeaderCarrier(r.Header))
}

type phases struct {
	tracer trace.Tracer
	parent context.Context

	mu    sync.Mutex
	last  time.Time
	count int
}

func (p *phases) ended(name string, at time.Time) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.count++
	if p.count > maxPhases || at.Before(p.last) {
		return
	}
	_, span := p.tracer.Start(p.parent, name, trace.WithTimestamp(p.last))
	span.End(trace.WithTimestamp(at))
	p.last = at
}
