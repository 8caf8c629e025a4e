package planner

import (
	"encoding/json"
	"errors"
	"io"

	"github.com/bulkhead-vm/bulkhead/internal/engine/dockerfile/plan"
)

// Serve reads one request from in, and answers on out with a run of [plan.Message].
func Serve(in io.Reader, out io.Writer) error {
	engine := pipes{json.NewDecoder(in), json.NewEncoder(out)}
	var request plan.Request
	if err := engine.Decode(&request); err != nil {
		return err
	}
	made, err := Plan(request, engine)
	if refusal, ok := errors.AsType[*plan.Error](err); ok {
		return engine.Encode(plan.Message{Refusal: refusal})
	}
	if err != nil {
		return err
	}
	return engine.Encode(plan.Message{Plan: made})
}

type pipes struct {
	*json.Decoder
	*json.Encoder
}

func (p pipes) Begin(line int) {
	_ = p.Encode(plan.Message{Line: line}) // the last message would fail too
}

func (p pipes) Config(image string) (config plan.Config, err error) {
	if err := p.Encode(plan.Message{Image: image}); err != nil {
		return config, err
	}
	err = p.Decode(&config)
	return config, err
}
