package store

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/sys/layer"
)

const (
	manifestName = "manifest.json"
	maxRecord    = 32 << 20
	// deltasFormat is that of a record whose root has deltas. A release that knew nothing of
	// them would run the guest on the wrong disk, so it must refuse the record.
	deltasFormat = 2
)

// Manifest describes a snapshot.
type Manifest struct {
	Shape Shape `json:"shape"`
	// Agent is the version of the protocol that the guest's agent speaks.
	Agent   int       `json:"agent"`
	Created time.Time `json:"created"`
	// Sandbox is the ID of the sandbox that it was taken of.
	Sandbox    string `json:"sandbox,omitempty"`
	Checkpoint bool   `json:"checkpoint,omitempty"`
	// Tenure, if set, is the only generation under which a suspended sandbox may be offered. Another
	// host may publish a checkpoint under it, so this copy must win a claim before it runs.
	Tenure string `json:"tenure,omitempty"`
	// Settings belongs to the engine.
	Settings json.RawMessage `json:"settings,omitempty"`

	MemoryLayers int `json:"memory_layers"`
	DiskLayers   int `json:"disk_layers"`
	RootDeltas   int `json:"root_deltas,omitempty"`
	// Files describes each of the folder's other files, by name.
	Files map[string]Member `json:"files"`
}

// RecordFormat gives the format of a record that holds m.
func (m *Manifest) RecordFormat() int { return formatWith(m.RootDeltas) }

func formatWith(deltas int) int {
	if deltas > 0 {
		return deltasFormat
	}
	return format
}

// Member describes one file of a snapshot.
type Member struct {
	Size int64  `json:"size"`
	Used int64  `json:"used"`
	Sum  string `json:"sum"`
}

// Shape is what a guest knows of its machine, and so cannot change.
type Shape struct {
	Platform
	CPUs int `json:"cpus"`
	// CPUModel is empty for the host's.
	CPUModel string  `json:"cpu_model,omitempty"`
	Memory   int64   `json:"memory"`
	Disk     int64   `json:"disk"`
	Network  bool    `json:"network,omitempty"`
	Volumes  []Mount `json:"volumes,omitempty"`
}

// Mount is a volume as a guest has it.
type Mount struct {
	Name     string        `json:"name"`
	Path     protocol.Text `json:"path"`
	ReadOnly bool          `json:"read_only,omitempty"`
	// Generation is the volume's, when the guest mounted it.
	Generation string `json:"generation"`
}

// envelope is the outside of every record in the store.
type envelope struct {
	Format int             `json:"format"`
	Sum    string          `json:"sum"`
	Body   json.RawMessage `json:"body"`
}

func sumOf(data []byte) string {
	sum := sha256.Sum256(data)
	return hex.EncodeToString(sum[:])
}

// EncodeRecord gives body a checksum, and the format that its RecordFormat says, or else the first.
func EncodeRecord(body any) ([]byte, error) {
	text, err := json.Marshal(body)
	if err != nil {
		return nil, err
	}
	if len(text) > maxRecord-1024 {
		return nil, fmt.Errorf("the record takes %d bytes, and the limit is %d", len(text), maxRecord)
	}
	version := format
	if newer, ok := body.(interface{ RecordFormat() int }); ok {
		version = newer.RecordFormat()
	}
	return fmt.Appendf(nil, "{\"format\":%d,\"sum\":%q,\"body\":%s}\n", version, sumOf(text), text), nil
}

// DecodeRecord undoes EncodeRecord.
func DecodeRecord(data []byte, body any) error {
	var e envelope
	err := json.Unmarshal(data, &e)
	switch {
	case e.Format > deltasFormat:
		return fmt.Errorf("has format %d: %w", e.Format, ErrVersion)
	case err != nil || e.Format < 1 || e.Sum != sumOf(e.Body) || json.Unmarshal(e.Body, body) != nil:
		return fmt.Errorf("is %w", ErrCorrupt)
	}
	return nil
}

// ReadRecord reads a file that holds what EncodeRecord returned.
func ReadRecord(path string, body any) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	data, err := io.ReadAll(io.LimitReader(f, maxRecord))
	if err != nil {
		return err
	}
	if err := DecodeRecord(data, body); err != nil {
		return fmt.Errorf("%s %w", filepath.Base(path), err)
	}
	return nil
}

// ReadRecord is the function of that name, for a file in the state folder.
func (s *Store) ReadRecord(path string, body any) error {
	defer s.User().Act()()
	return ReadRecord(path, body)
}

// WriteRecord replaces a record, whole and durably.
func (s *Store) WriteRecord(path string, body any) error {
	data, err := EncodeRecord(body)
	if err != nil {
		return err
	}
	return s.WriteFile(path, data)
}

func writeNewRecord(path string, body any) error {
	data, err := EncodeRecord(body)
	if err != nil {
		return err
	}
	return writeSynced(path, data)
}

// readFolderRecord reads the record that a published folder must have.
func readFolderRecord(dir, name string, body any) error {
	err := ReadRecord(filepath.Join(dir, name), body)
	if !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if _, err := os.Lstat(dir); err != nil {
		return ErrNotFound
	}
	return fmt.Errorf("%w: it has no %s", ErrCorrupt, name)
}

// Check refuses a manifest that this release cannot use.
func (m *Manifest) Check() error {
	if m.Agent > protocol.Version {
		return fmt.Errorf("its agent has protocol %d: %w", m.Agent, ErrVersion)
	}
	if m.Agent < 1 || min(m.MemoryLayers, m.DiskLayers) < 1 || max(m.MemoryLayers, m.DiskLayers) > layer.MaxDepth ||
		m.RootDeltas < 0 || m.RootDeltas > layer.MaxDeltas {
		return fmt.Errorf("%s is %w", manifestName, ErrCorrupt)
	}
	return nil
}
