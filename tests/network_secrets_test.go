//go:build host

package tests

import (
	"bufio"
	"bytes"
	"crypto/rand"
	"crypto/tls"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead"
)

// A labSearch counts the places in which each of its keys is found.
type labSearch map[string]int

func (s labSearch) in(r io.Reader) {
	const overlap = 256
	window := bufio.NewReaderSize(r, mib)
	for {
		data, err := window.Peek(mib)
		for text := range s {
			if bytes.Contains(data, []byte(text)) {
				s[text]++
			}
		}
		if err != nil {
			return
		}
		_, _ = window.Discard(mib - overlap)
	}
}

func (s labSearch) inFiles(t *testing.T, dir string) {
	require.NoError(t, filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.Type().IsRegular() {
			return err
		}
		f, err := os.Open(path)
		if err != nil {
			return err
		}
		defer f.Close()
		for end := int64(0); ; {
			start, err := f.Seek(end, unix.SEEK_DATA)
			if err != nil {
				require.ErrorIs(t, err, unix.ENXIO)
				return nil
			}
			if end, err = f.Seek(start, unix.SEEK_HOLE); err != nil {
				return err
			}
			s.in(io.NewSectionReader(f, start, end-start))
		}
	}))
}

// inProcess searches every page that a process has touched: its stack, with its
// environment, and for a VMM the guest's memory.
func (s labSearch) inProcess(t *testing.T, pid int) {
	maps, err := os.ReadFile(fmt.Sprintf("/proc/%d/maps", pid))
	require.NoError(t, err)
	var files [2]*os.File
	for i, name := range []string{"mem", "pagemap"} {
		files[i], err = os.Open(fmt.Sprintf("/proc/%d/%s", pid, name))
		require.NoError(t, err)
		defer files[i].Close()
	}
	const page, presentOrSwapped = 4096, 0xc0
	for line := range strings.Lines(string(maps)) {
		var start, end int64
		if _, err := fmt.Sscanf(line, "%x-%x r", &start, &end); err != nil {
			continue
		}
		entries := make([]byte, (end-start)/page*8)
		_, err := files[1].ReadAt(entries, start/page*8)
		require.NoError(t, err)
		for at := start; at <= end; at += page {
			if at == end || entries[(at-end)/page*8+int64(len(entries))+7]&presentOrSwapped == 0 {
				if at > start {
					s.in(io.NewSectionReader(files[0], start, at-start))
				}
				start = at + page
			}
		}
	}
}

func TestNetworkSecretsStayOutside(t *testing.T) {
	inLab(t, func(l *lab) {
		token := bulkhead.Secret{Name: "TOKEN", Value: rand.Text(), Hosts: []string{"api.example.com"}}
		t.Setenv(token.Name, token.Value) // as the command line has it
		l.HandleFunc("/echo", func(w http.ResponseWriter, r *http.Request) {
			_, password, _ := r.BasicAuth()
			w.Header().Set("X-Seen", password+" "+r.Header.Get("Authorization"))
		})
		var log bytes.Buffer
		config := l.config()
		config.StateDir, config.Logger = t.TempDir(), slog.New(slog.NewTextHandler(&log, &slog.HandlerOptions{Level: slog.LevelDebug}))
		config.Durable = true
		engine := open(t, config)
		const rules = "allow *.example.com internal"
		box := l.create(engine, bulkhead.Spec{Cold: true}, labPolicy(t, rules, token))
		// It is durable, so closing its engine would leave it running.
		defer func() { assert.NoError(t, box.Remove()) }()
		sent := func(scheme, host string) string {
			t.Helper()
			sh(t, box, "wget -O /dev/null "+scheme+"://x:$TOKEN@"+host+"/echo")
			_, password, _ := l.lastRequest().BasicAuth()
			return password
		}
		assert.Equal(t, bulkhead.Placeholder(token.Name), sent("https", "other.example.com"))
		assert.Equal(t, bulkhead.Placeholder(token.Name), sent("http", "api.example.com"))
		assert.Equal(t, token.Value, sent("https", "api.example.com"))

		// The placeholder shows that each search looks where the value would be.
		absent := func(where string, look func(labSearch), control string) {
			basic := base64.StdEncoding.EncodeToString([]byte("x:" + token.Value))
			found := labSearch{token.Value: 0, basic: 0, control: 0}
			look(found)
			assert.Zero(t, found[token.Value]+found[basic], where)
			assert.NotZero(t, found[control], where)
		}
		absent("the VMM and the guest", func(s labSearch) { s.inProcess(t, box.Info().PID) }, bulkhead.Placeholder(token.Name))
		_, err := box.Snapshot(t.Context(), bulkhead.SnapshotOptions{})
		require.NoError(t, err)
		absent("the state folder", func(s labSearch) { s.inFiles(t, config.StateDir) }, bulkhead.Placeholder(token.Name))
		unbound := token
		unbound.Hosts = nil
		refusal := box.SetPolicy(t.Context(), labPolicy(t, rules, unbound))
		require.ErrorIs(t, refusal, bulkhead.ErrInvalid)
		words, err := json.Marshal([]any{l.takeEvents(box), box.Policy(), box.Info(), token, refusal.Error(), fmt.Sprintf("%v %#[1]v", labPolicy(t, rules, token))})
		require.NoError(t, err)
		absent("events, errors and logs", func(s labSearch) { s.in(io.MultiReader(bytes.NewReader(words), &log)) }, `"secrets":["TOKEN"]`)

		// The next engine adopts the network, with the addresses that the guest has seen.
		var address string
		for i := 1; i <= 2; i++ {
			sh(t, box, fmt.Sprintf("wget -O /dev/null http://n%d.example.com", i))
			address = fmt.Sprint("44.128.0.", 2+i)
		}
		sh(t, box, "echo "+address+" n2.example.com >>/etc/hosts")
		require.NoError(t, engine.Close())
		adopted, err := open(t, config).Sandbox(box.ID())
		require.NoError(t, err)
		box = adopted
		assert.Equal(t, token.Value, sent("https", "api.example.com"))
		assert.Equal(t, "hello from n2.example.com", sh(t, box, "wget -O /dev/stdout http://n2.example.com"))

		token.Expires = time.Now()
		require.NoError(t, box.SetPolicy(t.Context(), labPolicy(t, rules, token)))
		assert.Contains(t, labFailure(t, box, "wget -O /dev/null https://x:$TOKEN@api.example.com"), "403")
	})
}

func TestNetworkCommandLine(t *testing.T) {
	inLab(t, func(l *lab) {
		dir := t.TempDir()
		for name, content := range map[string]string{
			"ca.pem": string(l.ca), "token": "from a file\n", "rules": "\ufeffAllow *.Example.COM. internal\r\n", "bad": "allow example.com\nalow example.org\n",
		} {
			require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(content), 0o600))
		}
		t.Chdir(dir)

		t.Run("a failed run lists what was denied", func(t *testing.T) {
			r := run(t, "--policy=rules", "--deny=admin.example.com", "--root-ca=ca.pem", "--audit=audit", "--secret=TOKEN@api.example.com", "--secret-file=TOKEN:token",
				"sh", "-c", "wget -O /dev/stdout https://x:$TOKEN@api.example.com; wget http://admin.example.com; wget http://example.org")
			assert.Equal(t, 1, r.status, r.stderr)
			require.Equal(t, "hello from api.example.com\n", r.stdout, r.stderr)
			_, password, _ := l.lastRequest().BasicAuth()
			assert.Equal(t, "from a file", password)
			assert.Regexp(t, `bulkhead: denied: admin.example.com: .*\(deny admin.example.com\)\n`+
				`bulkhead: denied: example.org: no rule allows this name; to allow it, add --allow example.org\n$`, r.stderr)
			audit, err := os.ReadFile("audit")
			require.NoError(t, err)
			assert.NotContains(t, string(audit), password)
			var events []bulkhead.Event
			for line := range bytes.Lines(audit) {
				events = append(events, bulkhead.Event{})
				require.NoError(t, json.Unmarshal(line, &events[len(events)-1]))
			}
			labDenied(t, events, bulkhead.EventDNS, "example.org", "no rule")
			assert.Contains(t, string(audit), `"secrets":["TOKEN"]`)
		})

		t.Run("traffic goes through a proxy, to servers that are verified", func(t *testing.T) {
			asked := make(chan *http.Request, 10)
			labServe(l.listen("3128"), func(c net.Conn) {
				if r, err := http.ReadRequest(bufio.NewReader(c)); err == nil {
					asked <- r
					_, _ = io.WriteString(c, "HTTP/1.1 200 OK\r\n\r\n")
					_ = tls.Server(c, l.secure).Handshake()
				}
			})
			t.Setenv("BULKHEAD_PROXY", "http://user:password@"+labServer+":3128")
			r := run(t, "--allow="+labOutside, "--proxy-by-name", "--audit=proxied", "wget", "https://"+labOutside)
			assert.Contains(t, r.stderr, "502")
			require.Len(t, asked, 1)
			request := <-asked
			assert.Equal(t, "CONNECT "+labOutside+":443", request.Method+" "+request.Host)
			assert.NotEmpty(t, request.Header.Get("Proxy-Authorization"))
			audit, err := os.ReadFile("proxied")
			require.NoError(t, err)
			assert.Contains(t, string(audit), "unknown authority")
		})

		t.Run("a bad policy starts nothing", func(t *testing.T) {
			r := run(t, "--policy=bad", "echo", "ran")
			assert.Equal(t, result{stderr: r.stderr, status: 125}, r)
			assert.Contains(t, r.stderr, "bad:2")
		})
	})
}
