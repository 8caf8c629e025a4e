package tools

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/client"
)

const (
	defaultSeconds, maxSeconds = 120, 3600
	maxDenials                 = 10

	interpreterPort = 49999
	// maxEvent is over an image in base64, with the same plot's other forms.
	maxEvent = 16 << 20
)

// patience is in the input of each tool that runs something.
type patience struct {
	Seconds int `json:"timeout_seconds,omitempty" jsonschema:"when to stop it, by default 120"`
}

func (p patience) duration() (time.Duration, error) {
	if p.Seconds < 0 || p.Seconds > maxSeconds {
		return 0, fmt.Errorf("timeout_seconds is from 1 to %d; start what takes longer in the background", maxSeconds)
	}
	return time.Duration(cmp.Or(p.Seconds, defaultSeconds)) * time.Second, nil
}

type commandInput struct {
	target
	patience
	Command    string `json:"command" jsonschema:"a line for /bin/sh"`
	Dir        string `json:"dir,omitempty" jsonschema:"the working folder"`
	Background bool   `json:"background,omitempty" jsonschema:"leave it running with no timeout, as for a server; send its output to a file"`
}

type codeInput struct {
	target
	patience
	Code     string `json:"code"`
	Language string `json:"language,omitempty" jsonschema:"python, which is the default, or javascript or bash"`
}

func (s *Session) addCommands() {
	addFor(s, "run_command", "Run a shell command in a sandbox, and return its output and its exit status.", s.runCommand)
	addFor(s, "run_code", "Run code in a sandbox. If it has a code interpreter, variables last between calls and plots come back as images.", s.runCode)
}

func (s *Session) runCommand(ctx context.Context, box *sandbox, in *commandInput, out *answer) (err error) {
	cmd := client.Command{Args: []string{"/bin/sh", "-c", in.Command}, Dir: in.Dir}
	if in.Background {
		pid, err := s.client.Background(ctx, box.ID, cmd)
		if err == nil {
			out.note(fmt.Sprintf("Started as process %d.", pid))
		}
		return err
	}
	if cmd.Timeout, err = in.duration(); err != nil {
		return err
	}
	defer s.tellDenials(ctx, box, out)
	return s.run(ctx, box, cmd, out)
}

func (s *Session) run(ctx context.Context, box *sandbox, cmd client.Command, out *answer) error {
	cmd.Stdout, cmd.Stderr = out, out
	err := s.client.Run(ctx, box.ID, cmd)
	exit, failed := errors.AsType[*client.ExitError](err)
	switch {
	case err == nil:
		out.note("[exit status 0]")
	case failed && exit.OutOfMemory:
		return fmt.Errorf("[exit status %d: the sandbox ran out of memory]", exit.Code)
	case failed:
		return fmt.Errorf("[exit status %d]", exit.Code)
	case errors.Is(err, context.DeadlineExceeded):
		return fmt.Errorf("[stopped after %v]", cmd.Timeout)
	}
	return err
}

// tellDenials adds those that have come since it last did.
func (s *Session) tellDenials(ctx context.Context, box *sandbox, out *answer) {
	if !box.Network {
		return
	}
	denials, _ := s.client.Denials(ctx, box.ID) // the next call will say what is wrong
	box.mu.Lock()
	defer box.mu.Unlock()
	fresh := 0
	for _, d := range denials {
		line := api.Denial{What: d.What, Rule: d.Rule, Reason: d.Reason}.String()
		if box.told[line] != d.Count {
			if fresh++; fresh <= maxDenials {
				out.note("[the network denied " + line + "; only the user can change that]")
			}
		}
		box.told[line] = d.Count
	}
	if fresh > maxDenials {
		out.note(fmt.Sprintf("[and %d more]", fresh-maxDenials))
	}
}

var programs = map[string][]string{"python": {"python3", "-"}, "javascript": {"node", "-"}, "bash": {"bash", "/dev/stdin"}}

func (s *Session) runCode(ctx context.Context, box *sandbox, in *codeInput, out *answer) error {
	language := strings.ToLower(cmp.Or(in.Language, "python"))
	if programs[language] == nil {
		return errors.New("the language is python, javascript or bash")
	}
	timeout, err := in.duration()
	if err != nil {
		return err
	}
	defer s.tellDenials(ctx, box, out)
	limited, cancel := context.WithTimeoutCause(ctx, timeout, fmt.Errorf("[stopped after %v]", timeout))
	defer cancel()
	body, _ := json.Marshal(map[string]string{"code": in.Code, "language": language}) // strings cannot fail
	request, err := http.NewRequestWithContext(limited, http.MethodPost, "/execute", bytes.NewReader(body))
	if err != nil {
		return err
	}
	request.Header.Set("Content-Type", "application/json")
	response, err := s.client.Port(&box.Sandbox, interpreterPort, request)
	if err != nil {
		return cmp.Or(context.Cause(limited), err)
	}
	defer response.Body.Close()
	if response.StatusCode == http.StatusOK {
		err := readEvents(response.Body, out)
		return cmp.Or(context.Cause(limited), err)
	}
	// The code must not run twice, so only a connection that was never made counts as no interpreter.
	why, _ := io.ReadAll(io.LimitReader(response.Body, maxNote))
	if response.StatusCode != http.StatusBadGateway || !bytes.Contains(why, []byte("refused")) {
		return fmt.Errorf("the interpreter answered %s: %s", response.Status, why)
	}
	out.note("[this sandbox has no interpreter, so variables do not last; to see a plot, save it and use read_file]")
	return s.run(ctx, box, client.Command{Args: programs[language], Stdin: strings.NewReader(in.Code), Timeout: timeout}, out)
}

func readEvents(body io.Reader, out *answer) (failure error) {
	lines := bufio.NewScanner(body)
	lines.Buffer(nil, maxEvent)
	for lines.Scan() {
		var event struct {
			Type, Text, Name, Value, Traceback string
			PNG, JPEG                          []byte
		}
		if err := json.Unmarshal(lines.Bytes(), &event); err != nil {
			return fmt.Errorf("the interpreter's answer is malformed: %w", err)
		}
		switch {
		case event.PNG != nil || event.JPEG != nil:
			out.image(append(event.PNG, event.JPEG...))
		case event.Type == "result":
			fmt.Fprintln(out, event.Text)
		case event.Type == "error":
			fmt.Fprintln(out, event.Traceback)
			failure = fmt.Errorf("[%s: %s]", event.Name, event.Value)
		default:
			fmt.Fprint(out, event.Text)
		}
	}
	if errors.Is(lines.Err(), bufio.ErrTooLong) {
		return fmt.Errorf("[a result was over %d MiB, so the output was cut there]", maxEvent>>20)
	}
	return cmp.Or(lines.Err(), failure)
}
