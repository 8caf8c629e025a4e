package bench

import (
	"bytes"
	"cmp"
	"context"
	"encoding/base64"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"

	"github.com/bulkhead-vm/bulkhead"
	"github.com/bulkhead-vm/bulkhead/internal/engine"
)

// maxAnswer bounds what is read of the interpreter's answer.
const maxAnswer = 1 << 16

func measureInterpreter(s *session) error {
	if s.options.Interpreter == "" {
		s.report.note("The code interpreter was not measured, since no template was named.")
		return nil
	}
	config := s.options.Config
	config.StateDir, config.Spares = s.templatesDir, 1
	owner, err := s.openWith(config)
	if err != nil {
		return err
	}
	// E2B's SDKs ask for a network.
	spec := bulkhead.Spec{Snapshot: s.options.Interpreter, Policy: &bulkhead.Policy{}}
	return s.sample(trial{"interpreter/from=template", "ms", func(m *sample) error {
		if err := owner.Warm(s.ctx, spec); err != nil {
			return err
		}
		time.Sleep(10 * time.Millisecond) // for a new spare to fall idle
		ctx := m.start()
		box, err := owner.Create(ctx, spec)
		if err != nil {
			return err
		}
		err = addOneAndOne(ctx, box)
		first := time.Now()
		m.stop("run_code", first)
		if err == nil {
			err = addOneAndOne(ctx, box)
			m.also("interpreter/again", "ms", milliseconds(time.Since(first)))
		}
		closing := box.Close()
		return cmp.Or(err, closing)
	}})
}

// addOneAndOne sends what the daemon passes on for run_code("1+1"), and reads all of the answer.
func addOneAndOne(ctx context.Context, box *bulkhead.Sandbox) error {
	const address = "localhost:49999"
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://"+address+"/execute", strings.NewReader(`{"code":"1+1"}`))
	if err != nil {
		return err
	}
	env, err := (*engine.Sandbox)(box).Environ()
	if err != nil {
		return err
	}
	env = append(env, "E2B_SANDBOX_ID="+box.ID())
	request.Header.Set("Content-Type", "application/json")
	request.Header.Set("Bulkhead-Environment", base64.StdEncoding.EncodeToString([]byte(strings.Join(env, "\x00"))))

	response, err := (&http.Transport{DialContext: box.DialContext, DisableKeepAlives: true}).RoundTrip(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	answer, err := io.ReadAll(io.LimitReader(response.Body, maxAnswer))
	if err == nil && !bytes.Contains(answer, []byte(`"text": "2"`)) {
		return fmt.Errorf("1+1 gave %s: %.300q", response.Status, answer)
	}
	return err
}
