// Package userland_test runs the commands that this module adds to u-root's.
package userland_test

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"
)

var bin string

func TestMain(m *testing.M) {
	var err error
	if bin, err = os.MkdirTemp("", "userland"); err == nil {
		build := exec.Command("go", "build", "-buildvcs=false", "-o", bin, "./cmd/...")
		build.Env, build.Stderr = append(os.Environ(), "CGO_ENABLED=0"), os.Stderr
		err = build.Run()
	}
	status := 1
	if err == nil {
		status = m.Run()
	} else {
		fmt.Fprintln(os.Stderr, err)
	}
	os.RemoveAll(bin)
	os.Exit(status)
}

// A script's status is negative if a signal ended the shell itself.
type script struct {
	name, text, output string
	status             int
}

func check(t *testing.T, scripts []script) {
	t.Helper()
	for _, s := range scripts {
		t.Run(s.name, func(t *testing.T) {
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			cmd := exec.CommandContext(ctx, filepath.Join(bin, "sh"), "-c", s.text, "name", "one", "t w o")
			var stderr strings.Builder
			cmd.Dir, cmd.Stderr, cmd.WaitDelay = t.TempDir(), &stderr, time.Minute
			cmd.Env = []string{"PATH=" + bin + ":" + os.Getenv("PATH")}
			output, err := cmd.Output()
			if cmd.ProcessState == nil || ctx.Err() != nil {
				t.Fatal(err, ctx.Err())
			}
			status := cmd.ProcessState.ExitCode()
			if wait := cmd.ProcessState.Sys().(syscall.WaitStatus); wait.Signaled() {
				status = -int(wait.Signal())
			}
			if string(output) != s.output || status != s.status {
				t.Errorf("got %q and %d, want %q and %d\n%s", output, status, s.output, s.status, &stderr)
			}
		})
	}
}

func TestShellGivesTrueStatuses(t *testing.T) {
	check(t, []script{
		{"empty", ``, "", 0},
		{"exit", `exit 42`, "", 42},
		{"program", `sh -c 'exit 7'`, "", 7},
		{"not found", `no-such-command; echo $?; ./none`, "127\n", 127},
		{"not executable", `: >f; ./f; echo $?; /`, "126\n", 126},
		{"syntax", `if`, "", 2},
		{"negated", `! sh -c 'exit 1'`, "", 0},
		{"errexit", `sh -ec 'false; echo no'`, "", 1},
		{"killed child", `sh -c 'kill -9 $$'; echo $?`, "137\n", 0},
		{"TERM", `kill $$; echo no`, "", -15},
		{"SEGV", `kill -SEGV $$; echo no`, "", -11},
		{"USR1 from outside", `sh -c 'kill -s USR1 $PPID'; echo no`, "", -10},
		{"exit in a pipeline", `echo | exit 3; echo $?`, "3\n", 0},
		{"closed pipe", `while :; do echo y; done | head -n 1`, "y\n", 0},
	})
}

func TestShellTakesArgumentsAndInput(t *testing.T) {
	check(t, []script{
		{"parameters", `printf '%s|' "$0" "$@"`, "name|one|t w o|", 0},
		{"script", `echo 'echo $0 $1' >s; sh s -x; chmod +x s; ./s y`, "s -x\n./s y\n", 0},
		{"input", `printf 'read x\ndata\necho $x $1\nexit 4' | sh -s a`, "data a\n", 4},
		{"no last newline", `printf 'trap "echo end" EXIT\necho a; false' | sh`, "a\nend\n", 1},
		{"interactive", `printf ')\necho on\n' | sh -i`, "on\n", 0},
		{"here document", "cat <<END\n$1\nEND", "one\n", 0},
		{"umask", `umask 027; umask; : >f; stat -c %a f`, "0027\n640\n", 0},
		{"unset", `export A=1 B=2; (unset A; env | grep '^[AB]=')`, "B=2\n", 0},
	})
}

func TestShellHandsItsProcessToTheLastCommand(t *testing.T) {
	check(t, []script{
		{"last", `sh -c 'test $$ = $1' sh $$`, "", 0},
		{"exec", `if :; then exec sh -c 'test $$ = $1' sh $$; fi; echo no`, "", 0},
		{"exec in a subshell", `(exec echo a); echo b`, "a\nb\n", 0},
		{"redirected", `mkdir d; cd d; sh -c 'echo a; echo b >&2; touch f; ls >&2' 2>&1 >/dev/null`, "b\nf\n", 0},
		{"exit trap", `trap 'echo end' 0; sh -c 'exit 3'`, "end\n", 3},
	})
}

func TestShellRunsJobsAsProcesses(t *testing.T) {
	check(t, []script{
		{"status", `(exit 9) & wait $!`, "", 9},
		{"killed", `sleep 600 & kill $!; wait $!`, "", 143},
		{"state", `f() { echo "$v $1"; }; v="it's"; f "$2" & wait`, "it's t w o\n", 0},
		{"here document", "cat <<END &\n$1\nEND\nwait", "one\n", 0},
		{"outlives the shell", `mkfifo p; sh -c 'echo late >p &'; cat p`, "late\n", 0},
		{"in eval", `eval '(exit 5) & wait $!'`, "", 5},
	})
}

func TestShellTrapsSignals(t *testing.T) {
	check(t, []script{
		{"goes on", `trap 'echo caught' USR1; kill -USR1 $$; echo after`, "caught\nafter\n", 0},
		{"exits", `trap 'exit 7' TERM; kill $$ & while :; do :; done`, "", 7},
		{"ends wait", `sleep 600 & trap "kill $!; exit 8" INT; sh -c 'kill -2 $PPID'; wait`, "", 8},
		{"ignored", `trap '' TERM; kill $$; echo on`, "on\n", 0},
		{"reset", `trap '' TERM; trap - TERM; kill $$; echo no`, "", -15},
		{"unknown", `trap : NOPE`, "", 1},
	})
}

func TestCommands(t *testing.T) {
	check(t, []script{
		{"env", `env -i A=1 'B=2 3' env`, "A=1\nB=2 3\n", 0},
		{"env statuses", `env nope; echo $?; env /; echo $?; env -z`, "127\n126\n", 125},
		{"cut fields", `printf 'a:b:c:d\nplain' | cut -d: -f1,3-`, "a:c:d\nplain\n", 0},
		{"cut bytes", `echo abcdef | cut -c -2,5`, "abe\n", 0},
		{"cut refuses", `cut -f 3-1 || cut -f 0 || cut -f x || cut`, "", 1},
		{"sha256sum", `printf abc | sha256sum - none`, "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad  -\n", 1},
		{"rmdir", `mkdir d; : >f; rmdir f d; echo $? *`, "1 f\n", 0},
		{"chown", `mkdir d; chown -R $(id -u):$(id -g) d && echo ok; chown no-such-user d`, "ok\n", 1},
		{"whoami", `test "$(whoami)" = "$(id -un)"`, "", 0},
		{"tr", `echo 'abc  1' | tr a-z A-Z | tr -s ' ' | tr '[:digit:]\n' x`, "ABC xx", 0},
		{"tr complement", `printf 'a\0b-1' | tr -cd 'a-b\061'; tr z-a x`, "ab1", 1},
		{"head", `seq 9 | head -2; seq 9 | head -n1; head -c 1K /dev/zero | wc -c; head none`, "1\n2\n1\n1024\n", 1},
		{"mkdir", `mkdir -p a/b a; mkdir -m 1777 c; stat -c %a c; mkdir a`, "1777\n", 1},
		{"ls", `mkdir d; touch d/.a d/b f; ls f d; ls -a d; ls -d d none`, "f\n\nd:\nb\n.\n..\n.a\nb\nd\n", 2},
		{"ls long", `ln -s x l; ls -l l | sed 's/ .* l / l /'`, "lrwxrwxrwx l -> x\n", 0},
		{"timeout", `timeout 1m sh -c 'exit 3'; echo $?; timeout 0.01 sh -c 'sleep 600; :'`, "3\n", 124},
		{"nproc", `test "$(nproc)" -ge 1`, "", 0},
	})
}
