package remote

import (
	"bytes"
	"crypto/hkdf"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"

	"github.com/minio/sio"

	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
)

// A sealed object is sealMagic, a salt, and a DARE 2.0 stream. Its key is derived from the
// hosts' key, the salt, the store's identity and the object's name, so it opens nowhere else.
const (
	sealMagic = "BHSEALED"
	saltBytes = 32
)

var errForged = fmt.Errorf("%w: it is damaged, or no host with the store's key wrote it", store.ErrCorrupt)

type sealer struct {
	key   []byte
	store string
}

func (s *sealer) derive(salt []byte, name string) []byte {
	key, _ := hkdf.Key(sha256.New, s.key, salt, s.store+"/"+name, sha256.Size) // only the length could fail it
	return key
}

func (s *sealer) config(salt []byte, name string) sio.Config {
	return sio.Config{Key: s.derive(salt, name), MinVersion: sio.Version20, MaxVersion: sio.Version20}
}

// seal writes to out an object of that name, which holds what fill writes.
func (s *sealer) seal(out io.Writer, name string, fill func(io.Writer) error) error {
	salt := make([]byte, saltBytes)
	_, _ = rand.Read(salt) // it never fails
	if _, err := out.Write(append([]byte(sealMagic), salt...)); err != nil {
		return err
	}
	// The wrapper keeps the library from closing out.
	plain, err := sio.EncryptWriter(struct{ io.Writer }{out}, s.config(salt, name))
	if err != nil {
		return err
	}
	if err := fill(plain); err != nil {
		return err
	}
	return plain.Close()
}

// open returns only bytes that it has authenticated. An object with no content passes,
// so the caller must refuse that.
func (s *sealer) open(in io.Reader, name string) (io.Reader, error) {
	head := make([]byte, len(sealMagic)+saltBytes)
	_, err := io.ReadFull(in, head)
	salt, sealed := bytes.CutPrefix(head, []byte(sealMagic))
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || err == nil && !sealed {
		return nil, errForged
	} else if err != nil {
		return nil, err
	}
	plain, err := sio.DecryptReader(in, s.config(salt, name))
	return readerFunc(func(p []byte) (int, error) {
		n, err := plain.Read(p)
		if errors.As(err, new(sio.Error)) {
			err = errForged
		}
		return n, err
	}), err
}
