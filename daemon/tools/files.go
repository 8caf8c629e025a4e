package tools

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"unicode/utf8"
)

const (
	// maxEdited is the most that edit_file holds.
	maxEdited = 8 << 20
	// maxOffset bounds what a read passes over.
	maxOffset = 1 << 30
)

type file struct {
	target
	Path string `json:"path" jsonschema:"a path in the sandbox"`
}

type readInput struct {
	file
	Offset int64 `json:"offset,omitempty" jsonschema:"the byte to start at"`
}

type writeInput struct {
	file
	Content string `json:"content"`
}

type editInput struct {
	file
	Old string `json:"old_text" jsonschema:"text that occurs exactly once"`
	New string `json:"new_text"`
}

func (s *Session) addFiles() {
	addFor(s, "read_file", "Read up to 32 KiB of a text file in a sandbox, or look at an image.", s.readFile)
	addFor(s, "write_file", "Make or replace a text file in a sandbox, and its folders.", s.writeFile)
	addFor(s, "edit_file", "Replace one piece of a text file in a sandbox.", s.editFile)
}

func (s *Session) readFile(ctx context.Context, box *sandbox, in *readInput, out *answer) error {
	if in.Offset < 0 || in.Offset > maxOffset {
		return fmt.Errorf("the offset is from 0 to %d; for more, run tail", maxOffset)
	}
	body, err := s.client.Open(ctx, box.ID, in.Path)
	if err != nil {
		return err
	}
	defer body.Close()
	content := bufio.NewReaderSize(body, maxOutput+1)
	if start, _ := content.Peek(512); isImage(start) { // a failure comes again below
		data, err := io.ReadAll(io.LimitReader(content, maxImage+1))
		out.image(data)
		return err
	}
	if n, err := content.Discard(int(in.Offset)); errors.Is(err, io.EOF) {
		return fmt.Errorf("the file has only %d bytes", n)
	}
	data, err := io.ReadAll(io.LimitReader(content, maxOutput+1))
	if bytes.IndexByte(data, 0) >= 0 {
		return errors.New("the file is neither text nor an image")
	}
	if len(data) > maxOutput {
		end := maxOutput
		for end > maxOutput-utf8.UTFMax && !utf8.RuneStart(data[end]) {
			end--
		}
		data = data[:end]
		out.note(fmt.Sprintf("[cut here; go on with the offset %d]", in.Offset+int64(end)))
	}
	_, _ = out.Write(data) // it cannot fail
	return err
}

func (s *Session) writeFile(ctx context.Context, box *sandbox, in *writeInput, out *answer) error {
	err := s.client.ReplaceFile(ctx, box.ID, in.Path, strings.NewReader(in.Content))
	if err == nil {
		out.note(fmt.Sprintf("Wrote %d bytes.", len(in.Content)))
	}
	return err
}

func (s *Session) editFile(ctx context.Context, box *sandbox, in *editInput, out *answer) error {
	// A model's calls may come at once, and each must see the others' edits.
	box.editing.Lock()
	defer box.editing.Unlock()
	body, err := s.client.Open(ctx, box.ID, in.Path)
	if err != nil {
		return err
	}
	defer body.Close()
	data, err := io.ReadAll(io.LimitReader(body, maxEdited+1))
	if err != nil {
		return err
	}
	if len(data) > maxEdited {
		return fmt.Errorf("the file is over %d MiB; edit it with a command", maxEdited>>20)
	}
	edited, err := replaceOnce(string(data), in.Old, in.New)
	if err != nil {
		return err
	}
	return s.writeFile(ctx, box, &writeInput{in.file, edited}, out)
}

// replaceOnce keeps the line endings of a file that has only CRLF, which a model does not type.
func replaceOnce(content, old, replacement string) (string, error) {
	if lines := strings.Count(content, "\n"); lines > 0 && lines == strings.Count(content, "\r\n") {
		crlf := strings.NewReplacer("\r\n", "\r\n", "\n", "\r\n")
		old, replacement = crlf.Replace(old), crlf.Replace(replacement)
	}
	first := strings.Index(content, old)
	switch {
	case old == "" || first < 0:
		return "", errors.New("old_text is not in the file; nothing was changed")
	case strings.Contains(content[first+1:], old):
		return "", errors.New("old_text is in the file more than once; give more of what is around it")
	}
	return content[:first] + replacement + content[first+len(old):], nil
}
