package interpreter

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

type server struct {
	address, home, generation string
}

func built(t *testing.T, name string) string {
	path, err := filepath.Abs("../../out/" + name)
	require.NoError(t, err)
	_, err = os.Stat(path)
	require.NoError(t, err, `run "make sdks"`)
	return path
}

func start(t *testing.T) *server {
	// A socket's path is too short for t.TempDir.
	home, err := os.MkdirTemp("", "home")
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, os.RemoveAll(home)) })
	s := &server{home: home, generation: filepath.Join(home, "generation")}
	require.NoError(t, os.WriteFile(s.generation, []byte("0000"), 0o600))

	cmd := exec.Command(built(t, "tools/interpreter/bin/python"), "-P", "-m", "bulkhead_interpreter", "--port=0", "--generation", s.generation)
	cmd.Env = []string{"PATH=/usr/bin:/bin", "HOME=" + home, "TMPDIR=" + home, "MPLCONFIGDIR=" + built(t, "tools/interpreter/matplotlib")}
	cmd.Dir, cmd.Stderr = home, os.Stderr
	stdout, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	t.Cleanup(func() {
		assert.NoError(t, cmd.Process.Signal(syscall.SIGTERM))
		assert.NoError(t, cmd.Wait())
	})
	_, err = fmt.Fscanf(stdout, "listening on %s", &s.address)
	require.NoError(t, err)
	return s
}

// call posts JSON. header holds names and values in turn.
func (s *server) call(t *testing.T, path, body string, header ...string) (int, string) {
	t.Helper()
	request, err := http.NewRequestWithContext(t.Context(), http.MethodPost, "http://"+s.address+path, strings.NewReader(body))
	require.NoError(t, err)
	for i := 0; i < len(header); i += 2 {
		request.Header.Add(header[i], header[i+1])
	}
	request.Header.Add("Content-Type", "application/json")
	response, err := (&http.Transport{DisableKeepAlives: true}).RoundTrip(request)
	require.NoError(t, err)
	defer response.Body.Close()
	reply, err := io.ReadAll(response.Body)
	require.NoError(t, err)
	return response.StatusCode, string(reply)
}

// cell is what a run gave, by the type of event.
type cell map[string]string

func (s *server) runIn(t *testing.T, language, code string, header ...string) cell {
	t.Helper()
	body, err := json.Marshal(map[string]string{"code": code, "language": language})
	require.NoError(t, err)
	status, reply := s.call(t, "/execute", string(body), header...)
	require.Equal(t, http.StatusOK, status, reply)
	got := cell{}
	for line := range strings.Lines(reply) {
		var event struct {
			Type, Text, Name, Value string
			Count                   json.Number `json:"execution_count"`
		}
		require.NoError(t, json.Unmarshal([]byte(line), &event))
		got[event.Type] += event.Text + event.Name + event.Value + event.Count.String()
	}
	return got
}

func (s *server) value(t *testing.T, code string, header ...string) string {
	t.Helper()
	got := s.runIn(t, "", code, header...)
	require.Empty(t, got["error"])
	return got["result"]
}

// One server is shared, since its start is most of the time. The first and last steps need it to themselves.
func TestServer(t *testing.T) {
	s := start(t)
	assert.Equal(t, cell{"number_of_executions": "1", "result": "(False, {})"}, s.runIn(t, "", "'pandas' in dir(), dict(Out)"))

	t.Run("SDKs", func(t *testing.T) {
		python := func(classes ...string) []string {
			return append([]string{built(t, "fixtures/e2b/bin/python"), "-B", "../testdata/interpreter/suite.py"}, classes...)
		}
		for name, args := range map[string][]string{
			"Python":     python(),
			"JavaScript": {built(t, "fixtures/e2b/bin/node"), "../testdata/interpreter/suite.cjs"},
		} {
			t.Run(name, func(t *testing.T) {
				suite := exec.CommandContext(t.Context(), args[0], args[1:]...)
				// In debug mode an SDK makes no sandbox, and takes the server's address as one's.
				suite.Env = []string{
					"E2B_DEBUG=true", "E2B_API_URL=http://" + s.address, "E2B_SANDBOX_URL=http://" + s.address, "E2B_API_KEY=e2b_00",
					"PYTHONPATH=" + built(t, "fixtures/e2b/python"), "NODE_PATH=" + built(t, "fixtures/e2b/node_modules"),
				}
				output, err := suite.CombinedOutput()
				require.NoError(t, err, "%s", output)
			})
		}
	})
	t.Run("Refusals", s.testRefusals)
	t.Run("SandboxVariables", s.testSandboxVariables)
	t.Run("Generators", s.testGenerators)
	t.Run("OtherKernels", s.testOtherKernels)
	t.Run("Death", s.testDeath)
	t.Run("Connections", s.testConnections)
}

func (s *server) testRefusals(t *testing.T) {
	for _, c := range []struct {
		path, body string
		status     int
		cause      string
	}{
		{"/execute", `{"code":`, 400, "not JSON"},
		{"/execute", strings.Repeat("[", 1e6), 400, "not JSON"},
		{"/execute", `[]`, 400, "JSON object"},
		{"/execute", `{}`, 400, "no code"},
		{"/execute", `{"code":1}`, 400, "code must be a string"},
		{"/execute", `{"code":"","context_id":"a","language":"bash"}`, 400, "not both"},
		{"/execute", `{"code":"","context_id":"a"}`, 404, "no context 'a'"},
		{"/execute", `{"code":"","env_vars":{"A=":""}}`, 400, "'A='"},
		{"/execute", `{"code":"","env_vars":{"A":"\u0000"}}`, 400, "NUL"},
		{"/execute", `{"code":"","env_vars":{"A":"\ud800"}}`, 400, "Unicode"},
		{"/execute", `{"code":"","env_vars":{"A":"` + strings.Repeat("x", 128<<10) + `"}}`, 413, "use a file"},
		{"/execute", `{"code":"","env_vars":{"A;B":""},"language":"bash"}`, 400, "'A;B'"},
		{"/execute", strings.Repeat(" ", 32<<20+1), 413, "put data in a file"},
		{"/contexts", `{"cwd":"\u0000"}`, 400, "not a folder"},
		{"/other", ``, 404, "/other"},
	} {
		status, reply := s.call(t, c.path, c.body)
		assert.Equal(t, c.status, status, "%.60s", c.body)
		assert.Contains(t, reply, c.cause)
	}
	status, _ := s.call(t, "/execute", `{"code":""}`, "Content-Type", "text/plain")
	assert.Equal(t, http.StatusUnsupportedMediaType, status)

	for body, want := range map[string]string{"5\r\n{\"cod\r\n7;x\r\ne\":\"7\"}\r\n0\r\n\r\n": `"text": "7"`, "-1\r\n": "not a length"} {
		conn, err := net.Dial("tcp", s.address)
		require.NoError(t, err)
		defer conn.Close()
		_, err = io.WriteString(conn, "POST /execute HTTP/1.1\r\nContent-Type: application/json\r\nTransfer-Encoding: chunked\r\n\r\n"+body)
		require.NoError(t, err)
		reply, err := io.ReadAll(conn)
		require.NoError(t, err)
		assert.Contains(t, string(reply), want)
	}
}

func (s *server) testSandboxVariables(t *testing.T) {
	told := func(entries ...string) []string {
		encoded := base64.StdEncoding.EncodeToString([]byte(strings.Join(entries, "\x00")))
		return []string{"Bulkhead-Environment", encoded[:3], "Bulkhead-Environment", encoded[3:]}
	}
	const show = "os.getenv('A'), os.getenv('B')"
	assert.Equal(t, "('2=', 'b')", s.value(t, "import os;"+show, told("A=1", "B=b", "A=2=")...))
	assert.Equal(t, "2=\n", s.runIn(t, "bash", "echo $A")["stdout"])
	s.value(t, "os.environ['A'] = 'mine'")
	assert.Equal(t, "('mine', None)", s.value(t, show, told("A=2=")...))
}

// A cell writes the file as the agent would, and lists the generators that have changed by its next line.
func (s *server) testGenerators(t *testing.T) {
	s.value(t, fmt.Sprintf(`
import _random, contextlib, itertools, numpy as np, os, pickle, random, signal, ssl
counter = itertools.count(1)
def changed(**own):
    def states():
        found = {"random": _random.Random.getstate(random._inst), "numpy": pickle.dumps(np.random.get_bit_generator())}
        return found | {name: _random.Random.getstate(g) if isinstance(g, random.Random) else pickle.dumps(g) for name, g in own.items()}
    before = states()
    with contextlib.suppress(KeyboardInterrupt), open(%q, "r+b", buffering=0) as file: file.write(b"%%04d" %% next(counter))
    after = states()
    return " ".join(name for name in before if before[name] != after[name])
def interrupt_once(*_, add=ssl.RAND_add):
    ssl.RAND_add = add
    signal.raise_signal(signal.SIGINT)
`, s.generation))
	for _, step := range [][2]string{
		{"changed()", "random numpy"},
		{"changed(a=random.Random(), b=np.random.default_rng(), c=np.random.RandomState(), d=np.random.default_rng().spawn(1)[0])", "random numpy a b c d"},
		{"changed(a=random.Random(0), b=np.random.default_rng(0), c=np.random.RandomState(0))", "random numpy"},
		{"saved = random.getstate(), np.random.get_state(); random.seed(0); np.random.seed(0); changed()", ""},
		{"chosen = random.getstate(), np.random.get_state(); random.setstate(saved[0]); np.random.set_state(saved[1]); changed()", "random numpy"},
		{"random.setstate(chosen[0]); np.random.set_state(chosen[1]); changed()", ""},
		{"pickle.loads(pickle.dumps(random.seed)), pickle.dumps(np.random.seed); random.seed(); np.random.seed(); changed()", "random numpy"},
		{"str(b'bulkhead' in pickle.dumps(np.random.default_rng()))", "False"},
		// A copy has lost its client, so an interrupt comes while it reseeds.
		{"ssl.RAND_add = interrupt_once; changed()", "random numpy"},
		// With the signal taken, the next cell's start does it.
		{"signal.signal(signal.SIGRTMAX - 7, signal.SIG_IGN); state = _random.Random.getstate(random._inst); changed()", ""},
		{"state == _random.Random.getstate(random._inst)", "False"},
	} {
		assert.Equal(t, step[1], s.value(t, step[0]), step[0])
	}

	const draw = "echo $RANDOM $RANDOM $RANDOM"
	seeded := s.runIn(t, "bash", "RANDOM=1; "+draw+"; RANDOM=1")["stdout"]
	require.Equal(t, seeded, s.runIn(t, "bash", draw+"; RANDOM=1")["stdout"])
	s.value(t, "changed()")
	assert.NotEqual(t, seeded, s.runIn(t, "bash", draw)["stdout"])
}

func (s *server) testOtherKernels(t *testing.T) {
	install := func(name string, argv ...string) {
		folder := filepath.Join(s.home, ".local/share/jupyter/kernels", name+"-kernel")
		spec, err := json.Marshal(map[string]any{"argv": argv, "language": name})
		require.NoError(t, err)
		require.NoError(t, os.MkdirAll(folder, 0o700))
		require.NoError(t, os.WriteFile(folder+"/kernel.json", append([]byte("\ufeff"), spec...), 0o600))
	}
	install("Broken", "sh", "-c", "echo no licence >&2; exit 4")
	status, reply := s.call(t, "/contexts", `{"language":"broken"}`)
	assert.Equal(t, http.StatusInternalServerError, status)
	assert.Contains(t, reply, "exited with status 4: no licence")
	install("Absent", "/no/such/program")
	assert.Contains(t, s.runIn(t, "absent", "")["error"], "/no/such/program")

	// A default context keeps its place though its kernel cannot start.
	for i, status := 0, 0; status != http.StatusTooManyRequests; i++ {
		require.Less(t, i, 128)
		install(fmt.Sprint("absent", i), "/no/such/program")
		status, _ = s.call(t, "/execute", fmt.Sprintf(`{"code":"","language":"absent%d"}`, i))
	}
}

func (s *server) testConnections(t *testing.T) {
	const tooMany = 257
	replies := make(chan []byte, tooMany)
	for range tooMany {
		conn, err := net.Dial("tcp", s.address)
		require.NoError(t, err)
		defer conn.Close()
		go func() {
			reply, _ := io.ReadAll(conn) // all but one end as the test closes them
			replies <- reply
		}()
	}
	assert.Contains(t, string(<-replies), "256 requests at once")
}

func (s *server) testDeath(t *testing.T) {
	assert.Contains(t, s.runIn(t, "", "import os; kept = 1; os.kill(os.getpid(), 9)")["error"], "out of memory")
	assert.Equal(t, cell{"number_of_executions": "1", "result": "False"}, s.runIn(t, "", "'kept' in dir()"))
}
