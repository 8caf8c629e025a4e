package store

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/internal/sys/layer"
	"github.com/bulkhead-vm/bulkhead/internal/sys/wholefile"
)

// A suspended sandbox leaves the host as its manifest and a stream for each file.
// A stream is a series of pieces in ascending order: a 64-bit offset, a 32-bit
// length and the data. What comes back is not trusted.
const (
	pieceHeader = 12
	maxPiece    = 1 << 20
	maxRoot     = 1 << 40

	offerName = "offer.json"
	// travelled stands in copiesDir where a foreign file's version would.
	travelled = "travelled"
)

// Offer marks a suspended sandbox that another host may have too.
type Offer struct {
	// Store identifies the remote store, and Generation this suspension in it.
	Store      string `json:"store"`
	Generation string `json:"generation"`
	// Token is known to this copy alone.
	Token string `json:"token"`
	// Made is zero in an offer of format 1.
	Made time.Time `json:"made,omitzero"`
}

// Offer returns a suspended sandbox's mark, or nil.
func (s *Store) Offer(id string) (*Offer, error) {
	defer s.User().Act()()
	offer := &Offer{}
	err := ReadRecord(s.Path(string(Suspended), id, offerName), offer)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	return offer, err
}

// SetOffer marks a suspended sandbox durably, or with nil removes the mark.
func (s *Store) SetOffer(id string, offer *Offer) error {
	defer s.User().Act()()
	path := s.Path(string(Suspended), id, offerName)
	if offer != nil {
		return s.WriteRecord(path, offer)
	}
	if err := os.Remove(path); err != nil {
		return err
	}
	return wholefile.SyncFolder(filepath.Dir(path))
}

// Part is one file of a suspended sandbox.
type Part struct {
	// Key is the same only for files with the same content.
	Key string
	// MaxStream bounds the length of its stream.
	MaxStream int64

	name string
	blob bool
	Member
}

// Parts lists the files that m must have, or refuses it. The caller checks m.Shape.
func (m *Manifest) Parts() (parts []Part, err error) {
	if err := m.Check(); err != nil {
		return nil, err
	}
	n := &Snapshot{Memory: make([]*File, m.MemoryLayers), Disk: make([]*File, m.DiskLayers)}
	files, blobs := n.members(make([]*File, m.RootDeltas)), n.blobs()
	for _, name := range append(slices.Sorted(maps.Keys(files)), slices.Sorted(maps.Keys(blobs))...) {
		member, listed := m.Files[name]
		p := Part{Key: "file-" + member.Sum, name: name, blob: blobs[name] != nil, Member: member}
		limit := int64(maxRoot)
		switch {
		case !listed && name == "network":
			continue
		case p.blob:
			// A VMM could otherwise write a state that has the checksum of a layer.
			p.Key, limit = "blob-"+member.Sum, maxBlob
		case strings.HasPrefix(name, "memory-"):
			limit = layer.MaxFileSize(m.Shape.Memory)
		case strings.HasPrefix(name, "disk-"):
			limit = layer.MaxFileSize(m.Shape.Disk)
		}
		if err := p.bound(limit); err != nil {
			return nil, err
		}
		parts = append(parts, p)
	}
	if len(parts) != len(m.Files) {
		return nil, fmt.Errorf("%s is %w: it lists files that do not belong", manifestName, ErrCorrupt)
	}
	return parts, nil
}

// OwnBytes returns the space that m's files take, apart from those that other sandboxes are likely to have.
func (m *Manifest) OwnBytes() (total int64) {
	for name, f := range m.Files {
		if !(&Part{name: name}).shared() {
			total += f.Used
		}
	}
	return total
}

func (p *Part) bound(limit int64) error {
	if p.Size < 1 || p.Size > limit || len(p.Sum) != 64 || strings.Trim(p.Sum, "0123456789abcdef") != "" {
		return fmt.Errorf("%s is %w: its file %s is missing or out of bounds", manifestName, ErrCorrupt, p.name)
	}
	p.MaxStream = p.Size + (p.Size/layer.BlockSize+1)*pieceHeader
	return nil
}

// RootPart returns the part for a layer of an image, which is the one that its sandboxes have too.
func RootPart(m Member) (Part, error) {
	p := Part{Key: "file-" + m.Sum, name: "root", Member: m}
	err := p.bound(maxRoot)
	return p, err
}

// Describe gives the size and the checksum of a file that never changes.
func (s *Store) Describe(f *os.File) (Member, error) {
	defer s.User().Act()()
	var stat unix.Stat_t
	if err := unix.Fstat(int(f.Fd()), &stat); err != nil {
		return Member{}, os.NewSyscallError("fstat", err)
	}
	sum, err := s.checksum(f)
	return Member{Size: stat.Size, Used: stat.Blocks * 512, Sum: sum}, err
}

// Sum returns f's checksum.
func (s *Store) Sum(f *File) (string, error) {
	described, err := s.Describe(f.file)
	return described.Sum, err
}

// PathOf returns where a stored snapshot has a part.
func (s *Store) PathOf(shelf Shelf, name string, p Part) string {
	return s.Path(string(shelf), name, p.name)
}

// shared reports whether other sandboxes are likely to have the same file.
func (p *Part) shared() bool {
	return slices.Contains([]string{"agent", "root", "memory-0", "disk-0"}, p.name) || strings.HasPrefix(p.name, "root-")
}

func (s *Store) verifyPart(p *Part, path string) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	var sum string
	if p.blob {
		var data []byte
		data, err = io.ReadAll(io.LimitReader(f, maxBlob))
		sum = sumOf(data)
	} else {
		sum, err = s.checksum(f)
	}
	if err == nil && sum != p.Sum {
		return fmt.Errorf("%w: its file %s fails its checksum", ErrCorrupt, p.name)
	}
	return err
}

// Export writes the stream of the part at path, if that is whole.
func (s *Store) Export(path string, p Part, w io.Writer) error {
	defer s.User().Act()()
	if err := s.verifyPart(&p, path); err != nil {
		return err
	}
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	return layer.EachPiece(f, func(offset int64, piece []byte) error {
		header := binary.LittleEndian.AppendUint32(binary.LittleEndian.AppendUint64(nil, uint64(offset)), uint32(len(piece)))
		if _, err := w.Write(header); err != nil {
			return err
		}
		_, err := w.Write(piece)
		return err
	})
}

// Remember lets [Store.Receive] find the part at path, if a boot cache, an image or another sandbox
// is likely to have it too, for as long as one of those has it.
func (s *Store) Remember(path string, p Part) {
	defer s.User().Act()()
	// Two names there would keep each other for good.
	if p.shared() && s.copyWith(p.Sum) == "" {
		_ = os.Link(path, s.Path(copiesDir, travelled+"."+p.Sum)) // at worst it is fetched
	}
}

func (s *Store) copyWith(sum string) (path string) {
	names, _ := s.names(copiesDir) // at worst it is fetched
	for _, name := range names {
		if strings.HasSuffix(name, "."+sum) {
			return s.Path(copiesDir, name)
		}
	}
	return ""
}

// Source gives the streams of parts, Width of them at a time.
type Source struct {
	Open  func(Part) (io.ReadCloser, error)
	Width int
}

// Import stores a snapshot, with a mark unless offer is nil, once every file has passed its
// checksum. It is claimed, as by Claim, from the moment that it exists.
func (s *Store) Import(shelf Shelf, name string, m *Manifest, offer *Offer, from Source) (claim *os.File, err error) {
	defer s.User().Act()()
	parts, err := m.Parts()
	if err := errors.Join(err, CheckName(name)); err != nil {
		return nil, err
	}
	err = s.publish(s.Path(string(shelf), name), func(dir string) error {
		var group errgroup.Group
		group.SetLimit(max(from.Width, 1))
		var failed atomic.Bool
		for _, p := range parts {
			group.Go(func() (err error) {
				if !failed.Load() {
					err = s.Receive(filepath.Join(dir, p.name), p, from.Open)
				}
				failed.CompareAndSwap(false, err != nil)
				return err
			})
		}
		if err := group.Wait(); err != nil {
			return err
		}
		if claim, err = os.Open(dir); err != nil {
			return err
		}
		if offer != nil {
			err = writeNewRecord(filepath.Join(dir, offerName), offer)
		}
		return errors.Join(err, lock(claim, unix.LOCK_EX), writeNewRecord(filepath.Join(dir, manifestName), m))
	})
	if err != nil {
		_ = claim.Close() // it may not have been opened
		return nil, err
	}
	return claim, nil
}

// Receive puts a part at path. It opens the stream only if this folder lacks the part, and no other
// call is bringing it.
func (s *Store) Receive(path string, p Part, open func(Part) (io.ReadCloser, error)) error {
	if p.shared() {
		defer s.receiving.Take(p.Sum)()
	}
	defer s.User().Act()()
	if known := s.copyWith(p.Sum); !p.blob && known != "" && s.verifyPart(&p, known) == nil && os.Link(known, path) == nil {
		return nil
	}
	stream, err := open(p)
	if err != nil {
		return err
	}
	err = receiveFile(path, stream, p.Size)
	if _ = stream.Close(); err != nil {
		return fmt.Errorf("its file %s: %w", p.name, err)
	}
	if err := s.verifyPart(&p, path); err != nil {
		return err
	}
	s.Remember(path, p)
	return nil
}

func receiveFile(path string, stream io.Reader, size int64) error {
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	err = readPieces(bufio.NewReader(stream), size, func(offset int64, piece []byte) error {
		return layer.WriteSparse(int(f.Fd()), piece, offset)
	})
	if err == nil {
		err = errors.Join(f.Truncate(size), f.Sync())
	}
	return errors.Join(err, f.Close())
}

// readPieces visits a stream's pieces, which start on a block and end by size.
func readPieces(r io.Reader, size int64, use func(offset int64, piece []byte) error) error {
	var header [pieceHeader]byte
	var piece []byte
	for end := uint64(0); ; {
		_, err := io.ReadFull(r, header[:])
		if errors.Is(err, io.EOF) {
			return nil
		}
		offset, length := binary.LittleEndian.Uint64(header[:]), uint64(binary.LittleEndian.Uint32(header[8:]))
		if err == nil {
			if offset < end || offset%layer.BlockSize != 0 || offset > uint64(size) || length == 0 || length > min(maxPiece, uint64(size)-offset) {
				return fmt.Errorf("%w: a piece is out of place", ErrCorrupt)
			}
			piece = slices.Grow(piece[:0], int(length))[:length]
			_, err = io.ReadFull(r, piece)
		}
		if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
			return fmt.Errorf("%w: a piece is cut short", ErrCorrupt)
		}
		if err == nil {
			err = use(int64(offset), piece)
		}
		if err != nil {
			return err
		}
		end = offset + length
	}
}
