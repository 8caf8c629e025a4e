//go:build host

package tests

import (
	"bufio"
	"bytes"
	"crypto/rand"
	"fmt"
	"io"
	"net"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead"
)

// labDenied requires an event that denies host for a reason.
func labDenied(t *testing.T, events []bulkhead.Event, kind bulkhead.EventKind, host, reason string) {
	t.Helper()
	require.True(t, slices.ContainsFunc(events, func(e bulkhead.Event) bool {
		return !e.Allowed && e.Kind == kind && e.Host == host && strings.Contains(e.Reason, reason) && e.Rule != ""
	}), "no %s event denies %q because %q in %+v", kind, host, reason, events)
}

// labStream has the guest connect to a server that speaks first and then echoes.
// The function that it returns reports whether the connection still works.
func labStream(t *testing.T, box *bulkhead.Sandbox, host, port string) (works func() bool) {
	t.Helper()
	cmd := box.Command(t.Context(), "busybox", "nc", host, port)
	in, err := cmd.StdinPipe()
	require.NoError(t, err)
	pipe, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	out := bufio.NewReader(pipe)
	banner, _ := out.ReadString('\n')
	require.Equal(t, "ready\n", banner)
	return func() bool {
		_, _ = io.WriteString(in, "echo\n")
		line, _ := out.ReadString('\n')
		return line == "echo\n"
	}
}

func labEcho(c net.Conn) { _, _ = io.Copy(c, io.MultiReader(strings.NewReader("ready\n"), c)) }

func TestNetworkPolicyHolds(t *testing.T) {
	inLab(t, func(l *lab) {
		const good, other, base = "good.example.com", "other.example.com", "allow good.example.com internal\n"
		box := l.create(open(t, l.config()), debian(), labPolicy(t, base))
		// OpenSSL is slow to read the whole bundle, so this leaves only the gateway's CA.
		sh(t, box, `tac $SSL_CERT_FILE | sed /BEGIN/q | tac >/ca.pem && cp /ca.pem $SSL_CERT_FILE`)
		address := labAddress(t, box, good)
		use := func(t *testing.T, file string) {
			require.NoError(t, box.SetPolicy(t.Context(), labPolicy(t, file)))
			l.takeEvents(box)
		}

		t.Run("another name on the same address is refused", func(t *testing.T) {
			assert.Equal(t, "hello from "+good, sh(t, box, "curl -sS https://"+good))
			assert.Contains(t, labFailure(t, box, labGet+"http://"+other), "bad address")
			assert.Contains(t, labFailure(t, box, labGet+"--header 'Host: "+other+"' http://"+labServer), "refused")
			assert.Contains(t, labFailure(t, box, "curl -sSk --resolve "+other+":443:"+address+" https://"+other), "unrecognized name")
			assert.Equal(t, 2, strings.Count(sh(t, box, fmt.Sprintf("curl -sS -H 'Host: %[1]s' https://%[2]s --next --http1.1 -H 'Host: %[1]s' https://%[2]s", other, good)),
				"Bulkhead denied GET"))
			events := l.takeEvents(box)
			labDenied(t, events, bulkhead.EventDNS, other, "no rule")
			labDenied(t, events, bulkhead.EventPacket, labServer, "private address")
			labDenied(t, events, bulkhead.EventTLS, good, "server name is "+other)
			labDenied(t, events, bulkhead.EventRequest, good, "host is "+other)
		})

		t.Run("root gains nothing from its hosts file, resolver, routes or address", func(t *testing.T) {
			sh(t, box, "cp /etc/hosts /etc/resolv.conf /tmp")
			assert.Contains(t, labFailure(t, box, "echo "+labServer+" "+other+" >/etc/hosts; "+labGet+"http://"+other), "refused")
			assert.Contains(t, labFailure(t, box, "echo "+address+" "+other+" >/etc/hosts; "+labGet+"http://"+other), "403")
			labFailure(t, box, "cp /tmp/hosts /etc; echo nameserver "+labServer+" >/etc/resolv.conf; getent hosts "+other)
			sh(t, box, "cp /tmp/resolv.conf /etc")
			// The kernel would answer for an address on the link, were it not for the rules.
			const neighbour = "ip neigh replace " + labServer + " lladdr 02:62:68:00:00:01 dev eth0"
			sh(t, box, "ip route add "+labServer+" dev eth0 && "+neighbour)
			assert.Contains(t, labFailure(t, box, labGet+"http://"+labServer), "refused")
			events := l.takeEvents(box)
			labDenied(t, events, bulkhead.EventPacket, labServer, "private address")

			// What the guest's own address may do, the host's may not.
			use(t, base+"allow udp://"+labServer+":9")
			server := l.listenUDP("9")
			send := func(text string) string { return "bash -c 'echo " + text + " >/dev/udp/" + labServer + "/9'" }
			sh(t, box, "ip addr add "+labHost+"/32 dev eth0 && ip route replace "+labServer+" dev eth0 src "+labHost+" && "+send("forged"))
			sh(t, box, "ip route del "+labServer+" && ip addr del "+labHost+"/32 dev eth0 && "+send("genuine"))
			got := make([]byte, 100)
			n, _, err := server.ReadFrom(got)
			require.NoError(t, err)
			assert.Equal(t, "genuine\n", string(got[:n]))
			labDenied(t, l.takeEvents(box), bulkhead.EventPacket, "", "source")
		})

		t.Run("neither the resolver nor the server has heard of an unlisted name", func(t *testing.T) {
			assert.Equal(t, "hello from "+good, sh(t, box, labGet+"http://"+good))
			lookups, hosts := l.seen()
			assert.Equal(t, []string{good}, lookups)
			assert.Equal(t, []string{good}, hosts)
		})

		t.Run("a private address stays closed behind a name, and the host inside a range", func(t *testing.T) {
			use(t, "allow "+good)
			assert.Contains(t, labFailure(t, box, labGet+"http://"+good), "403")
			labDenied(t, l.takeEvents(box), bulkhead.EventDial, good, "private")
			onHost, err := net.Listen("tcp4", labHost+":80")
			require.NoError(t, err)
			go func() { _ = http.Serve(onHost, l) }()
			use(t, "allow 10.99.0.0/24")
			assert.Equal(t, "hello from "+labServer, sh(t, box, labGet+"http://"+labServer))
			labFailure(t, box, labGet+"http://"+labHost)
			labDenied(t, l.takeEvents(box), bulkhead.EventConnect, labHost, "host address")
			use(t, "allow "+labHost+":80")
			assert.Equal(t, "hello from "+labHost, sh(t, box, labGet+"http://"+labHost))
		})

		t.Run("a read-only host says why it refuses", func(t *testing.T) {
			use(t, "allow "+good+" internal methods=GET")
			assert.Contains(t, sh(t, box, "curl -sS -d x http://"+good), "add --allow 'good.example.com methods=POST internal'")
			assert.NotEqual(t, "POST", l.lastRequest().Method)
		})

		t.Run("bulk data arrives whole both ways, and is counted", func(t *testing.T) {
			use(t, base)
			data, uploaded := make([]byte, rounds(2, 64)*mib), make(chan []byte, 1)
			_, _ = rand.Read(data)
			l.HandleFunc("GET /data", func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(data) })
			l.HandleFunc("PUT /data", func(_ http.ResponseWriter, r *http.Request) {
				body, _ := io.ReadAll(r.Body)
				uploaded <- body
			})
			before := box.Traffic()
			sh(t, box, labGet+"http://"+good+"/data | curl -fsS -T - http://"+good+"/data")
			assert.True(t, bytes.Equal(data, <-uploaded))
			after := box.Traffic()
			assert.GreaterOrEqual(t, after.BytesSent-before.BytesSent, uint64(len(data)))
			assert.GreaterOrEqual(t, after.BytesReceived-before.BytesReceived, uint64(len(data)))
			assert.Greater(t, after.Allowed[strings.TrimSpace(base)], before.Allowed[strings.TrimSpace(base)])
		})

		t.Run("an update of 5,000 rules applies whole or not at all, and cuts what it revokes", func(t *testing.T) {
			labServe(l.listen("7"), labEcho)
			labServe(l.listen("9999"), labEcho)
			const keep = "allow kept.example.com:7 internal passthrough\n"
			use(t, keep+"allow cut.example.com:7 internal passthrough\nallow "+labServer+":7")
			kept, byName, byAddress := labStream(t, box, "kept.example.com", "7"), labStream(t, box, "cut.example.com", "7"), labStream(t, box, labServer, "7")
			file := []byte(keep)
			for i := range 2500 {
				file = fmt.Appendf(file, "allow %s:%d\nallow n%d.example.com:7 internal passthrough\n", labServer, 9999-2*i, i)
			}
			large, old := labPolicy(t, string(file)), box.Policy()
			spoiled := bulkhead.Policy{Allow: append(slices.Clone(large.Allow), bulkhead.Rule{Host: ".example.com"})}
			require.ErrorIs(t, box.SetPolicy(t.Context(), spoiled), bulkhead.ErrInvalid)
			assert.Equal(t, old, box.Policy())
			assert.True(t, byName() && byAddress())
			assert.Contains(t, labFailure(t, box, "busybox nc "+labServer+" 9999"), "refused")

			require.NoError(t, box.SetPolicy(t.Context(), large))
			events := l.takeEvents(box)
			labDenied(t, events, bulkhead.EventRevoke, "cut.example.com", "no rule")
			labDenied(t, events, bulkhead.EventRevoke, labServer, "no rule")
			assert.False(t, byName())
			assert.False(t, byAddress())
			assert.True(t, kept())
			assert.True(t, labStream(t, box, labServer, "9999")())
			assert.True(t, labStream(t, box, "n2499.example.com", "7")())
			assert.Contains(t, labFailure(t, box, "busybox nc "+labServer+" 9998"), "refused")
			assert.Len(t, box.Policy().Allow, 5001)
		})
	})
}

func TestNetworkSurvivesForksAndRestores(t *testing.T) {
	inLab(t, func(l *lab) {
		engine := open(t, l.config())
		parent := l.create(engine, bulkhead.Spec{}, labPolicy(t, "allow *.example.com internal"))
		// A snapshot of the Debian root would have to store all of it.
		require.NoError(t, parent.CopyIn(t.Context(), fixture("debian/bin/busybox"), "/bin/busybox"))
		sh := func(t *testing.T, box *bulkhead.Sandbox, script string) string {
			return output(t, box, "busybox", "sh", "-c", script)
		}
		name := func(i int) string { return fmt.Sprintf("n%d.example.com", i) }
		n := rounds(3, 20)
		// From here on the guests go by addresses that the parent was given.
		var hosts string
		answers := sh(t, parent, fmt.Sprintf("for i in $(seq 0 %d); do nslookup -type=a n$i.example.com; done", n))
		for _, match := range regexp.MustCompile(`Name:\s+(\S+)\s+Address: (\S+)`).FindAllStringSubmatch(answers, -1) {
			hosts += match[2] + " " + match[1] + "\n"
		}
		require.Equal(t, n+1, strings.Count(hosts, "\n"), answers)
		sh(t, parent, "echo '"+hosts+"' >>/etc/hosts")
		reachesOnly := func(t *testing.T, box *bulkhead.Sandbox, i int) {
			t.Helper()
			assert.Equal(t, "hello from "+name(i), sh(t, box, labGet+"http://"+name(i)+" && ! "+labGet+"http://"+name(i+1)))
			require.Len(t, box.Denials(), 1)
			assert.Equal(t, "tcp "+name(i+1)+":80", box.Denials()[0].What)
		}

		t.Run("forks are online at once, each with its own policy", func(t *testing.T) {
			forks, err := parent.Fork(t.Context(), n)
			require.NoError(t, err)
			// No fork gets its answer until all have a request open.
			arrived, all := make(chan struct{}), make(chan struct{})
			l.HandleFunc("/meet", func(w http.ResponseWriter, r *http.Request) {
				arrived <- struct{}{}
				<-all
				_, _ = io.WriteString(w, r.Host)
			})
			answers := make([]chan string, n)
			for i, fork := range forks {
				require.NoError(t, fork.SetPolicy(t.Context(), labPolicy(t, "allow "+name(i)+" internal")))
				answers[i] = make(chan string, 1)
				go func() {
					out, _ := fork.Command(t.Context(), "busybox", "sh", "-c", labGet+"http://"+name(i)+"/meet 2>&1").Output()
					answers[i] <- string(out)
				}()
				select {
				case <-arrived:
				case early := <-answers[i]:
					require.FailNow(t, "a fork did not reach the server", early)
				}
			}
			close(all)
			for i, fork := range forks {
				assert.Equal(t, name(i), <-answers[i])
				reachesOnly(t, fork, i)
				assert.True(t, slices.ContainsFunc(l.takeEvents(fork), func(e bulkhead.Event) bool { return e.Sandbox == fork.ID() && !e.Allowed }))
				require.NoError(t, fork.Close())
			}
			assert.Empty(t, parent.Denials())
		})

		require.NoError(t, parent.SetPolicy(t.Context(), labPolicy(t, "allow "+name(1)+" internal")))
		t.Run("a snapshot brings its policy unless it is given another", func(t *testing.T) {
			snapshot, err := parent.Snapshot(t.Context(), bulkhead.SnapshotOptions{})
			require.NoError(t, err)
			defer func() { require.NoError(t, engine.RemoveSnapshot(snapshot.Name)) }()
			reachesOnly(t, create(t, engine, bulkhead.Spec{Snapshot: snapshot.Name}), 1)
			reachesOnly(t, create(t, engine, bulkhead.Spec{Snapshot: snapshot.Name, Policy: new(labPolicy(t, "allow "+name(0)+" internal"))}), 0)
		})

		t.Run("a policy set during suspension holds under another engine", func(t *testing.T) {
			require.NoError(t, parent.Suspend(t.Context()))
			require.NoError(t, parent.SetPolicy(t.Context(), labPolicy(t, "allow "+name(2)+" internal")))
			require.NoError(t, engine.Close())
			box, err := open(t, l.config()).Sandbox(parent.ID())
			require.NoError(t, err)
			require.NoError(t, box.Resume(t.Context()))
			reachesOnly(t, box, 2)
		})
	})
}
