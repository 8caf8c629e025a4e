package main

import (
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func settingsOf(t *testing.T, args string, env map[string]string) *settings {
	t.Helper()
	s, err := readSettings(strings.Fields(args), func(name string) string { return env[name] }, 2, 16<<30)
	require.NoError(t, err)
	return s
}

// planned returns the names of the jobs for a small clone.
func planned(t *testing.T, args string, env map[string]string, kvm bool) (names []string, err error) {
	t.Helper()
	p := &plan{
		settings: settingsOf(t, args, env),
		hasKVM:   func() bool { return kvm },
		find: func(tag string, patterns ...string) ([]*testPackage, error) {
			return slices.DeleteFunc([]*testPackage{
				{dir: "./emulate", tag: "emulate", tests: []string{"TestFlags", "TestEmulatedOne", "TestEmulatedTwo"}},
				{dir: "./jailer", tag: "host", tests: []string{"TestUnit", "TestHostOne", "TestHostTwo"}},
				{dir: "./tests", tag: "host", tests: []string{shortLife, fullOnly[0]}},
				{dir: "./vmm", tag: "host", tests: []string{"TestHostBoots"}},
			}, func(p *testPackage) bool {
				return p.tag != tag || patterns[0] != "./..." && !slices.Contains(patterns, p.dir)
			}), nil
		},
	}
	err = p.addKinds()
	for _, j := range p.jobs {
		names = append(names, j.name)
	}
	return names, err
}

func TestKindsAndVariablesSelectJobs(t *testing.T) {
	const life = "./tests " + shortLife
	slow := "./tests " + fullOnly[0]
	for name, c := range map[string]struct {
		args string
		env  map[string]string
		kvm  bool
		want []string
	}{
		"make test": {args: "unit emulate host lives", want: []string{
			"unit tests", "unit tests of guest/userland", "./emulate (2 tests)",
			"./jailer (2 tests)", life, "./vmm TestHostBoots", life + " [--cpu intel]", life + " [--linux 6.1]",
		}},
		"full":     {args: "full host", env: map[string]string{"PKG": "./tests"}, want: []string{life, slow}},
		"soak":     {args: "host", env: map[string]string{"PKG": "./tests", "BULKHEAD_SOAK": "1"}, want: []string{life, slow}},
		"by name":  {args: "host", env: map[string]string{"RUN": fullOnly[0] + "$|Two"}, want: []string{"./jailer TestHostTwo", slow}},
		"subtests": {args: "host", env: map[string]string{"RUN": "Short/a/b"}, want: []string{life + "/a/b"}},
		"KVM":      {args: "host", kvm: true, want: []string{"./jailer (2 tests)", life + " [KVM]", "./vmm TestHostBoots [KVM]"}},
		"EMULATE": {
			args: "host", kvm: true, env: map[string]string{"PKG": "./vmm", "EMULATE": " --cpu  intel"},
			want: []string{"./vmm TestHostBoots [--cpu intel]"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			got, err := planned(t, c.args, c.env, c.kvm)
			require.NoError(t, err)
			assert.Equal(t, c.want, got)
		})
	}
}

func TestSelectingNothingIsAnError(t *testing.T) {
	_, err := planned(t, "host", map[string]string{"RUN": "Absent"}, false)
	assert.ErrorContains(t, err, "RUN=Absent")
	_, err = planned(t, "hosts", nil, false)
	assert.ErrorContains(t, err, "--smt")
}

func TestBadSettingsAreNamed(t *testing.T) {
	for _, c := range [][4]string{{"", "", "", "kinds"}, {"hots", "", "", "hots"}, {"host", "HOSTS", "0", "HOSTS"}, {"host", "RUN", "(", "RUN"}} {
		env := map[string]string{c[1]: c[2]}
		_, err := readSettings(strings.Fields(c[0]), func(name string) string { return env[name] }, 2, 16<<30)
		assert.ErrorContains(t, err, c[3])
	}
}

func TestSlotsFollowCPUsAndMemory(t *testing.T) {
	for _, c := range []struct{ cpus, gib, want int }{{2, 24, 2}, {64, 256, 4}, {8, 12, 3}, {8, 2, 1}} {
		s, err := readSettings([]string{"host"}, func(string) string { return "" }, c.cpus, uint64(c.gib)<<30)
		require.NoError(t, err)
		assert.Equal(t, c.want, s.slots)
	}
	assert.Equal(t, 7, settingsOf(t, "host", map[string]string{"HOSTS": "7"}).slots)
}

func TestWorkersGetTheirHostsFlags(t *testing.T) {
	p := &plan{settings: settingsOf(t, "full host", map[string]string{"MEMORY": "3G"}), out: "/out"}
	command := func(where place) string { return strings.Join(p.workerCommand(where, "runtests"), " ") }
	assert.Regexp(t, `bulkhead-emulate --memory 3G --linux 6.1 -- .* BULKHEAD_FULL=1 BULKHEAD_TEST_HOST=--linux 6.1 runtests worker$`,
		command(place{emulated, "--linux 6.1"}))
	assert.Contains(t, command(place{emulated, "--cpu=haswell"}), "bulkhead-emulate --cpu=haswell -- ")
	assert.NotContains(t, command(place{kind: onKVM}), "bulkhead-emulate")
}

// A test that is renamed would otherwise drop off its list unseen.
func TestListsNameTestsThatExist(t *testing.T) {
	files, err := filepath.Glob("../../../tests/*_test.go")
	require.NoError(t, err)
	tests, err := testsIn(append(files, "../../../internal/storage/remote/hosts_test.go"))
	require.NoError(t, err)
	assert.Subset(t, tests, fullOnly)
	for _, host := range slices.Concat(otherHosts["lives"], otherHosts["hosts"]) {
		for test := range strings.SplitSeq(host.tests, "|") {
			if test != vmmTests {
				assert.Contains(t, tests, test)
			}
		}
	}
}

func TestOnlyPackagesWithTaggedTestsAreFound(t *testing.T) {
	t.Chdir("../../..")
	found, err := findPackages(t.Context(), "host", []string{"./jailer", "./tests", "./emulate"}, "/bin")
	require.NoError(t, err)
	require.Len(t, found, 2)
	assert.Equal(t, "./jailer", found[0].dir)
	assert.NotContains(t, found[0].tests, "TestMain")
	assert.Contains(t, found[1].tests, shortLife)
}
