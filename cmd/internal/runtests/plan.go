package main

import (
	"context"
	"fmt"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"
)

// fullOnly are the slow tests that "make test" leaves to "make test-full". Whatever
// feature one of them uses, some other test uses in a real guest too.
var fullOnly = []string{
	// TestDaemonsShareARemoteStore moves a guest through a remote store, whose own tests try each step.
	"TestEmulatedProcessCountsOnAcrossHosts",
	"TestRemoteSandboxHasOneOwner",
	// TestDaemonLosesNothingByDefault and TestRestartIsTheWayOutOfAnotherCPU restart guests.
	"TestRestartHasWhatTheGuestSynced",
	// TestNetworkServesWhatAgentsAskFor signs in a guest, and TestEmulatedAWSClientsWorkWithPlaceholders runs this SDK.
	"TestNetworkAWSSDKWorksWithPlaceholders",
	// TestTrustReachesTheStoresOfARoot checks the stores that these programs read.
	"TestTrustInPackageManagers", "TestTrustInJava", "TestTrustInChromiumsHeadlessShell", "TestTrustInChromium", "TestTrustInFirefox",
	// TestOrdinarySoftwareWorks, verify's containers and the tests of the kernel and of the disk try what these stand on.
	"TestDockerAndComposeWorkWithTheirDefaults",
	"TestPodmanWorksWithItsDefaults",
	"TestSystemToolsWork",
	// TestCommandsJoinTheSystemsManagerWhileItRuns has a script in its place.
	"TestSystemdManagesServices",
	// TestE2BBuildsTemplatesFromPython uses the same routes.
	"TestE2BBuildsTemplatesFromJavaScriptAndItsCommand",
	// TestE2BSDKs runs the newest SDKs.
	"TestE2BCLIAndOldestSDKUnderTheDefaultCeiling",
	// TestASandboxKeepsItsImagesLayers does as much with four layers.
	"TestASandboxKeepsTheDeepestImagesLayers",
	"TestAGuestSeesUmocisTreeOfRandomLayers",
	// The tests of builds run an export, and the image store's own tests push and use mirrors.
	"TestAnImageIsPushedMirroredExportedAndRun",
	// TestADockerfileBuildsAndRebuildsOnlyWhatChanged and TestE2BBuildsTemplatesFromPython build, and others commit and check a layer.
	"TestAKeyBuildsAndCommitsThroughTheDaemon", "TestADockerfileTakesDockersOptions", "TestADockerfileInstallsPackagesFromMirrors",
	"TestCopyStepsNeedNothingOfTheImage", "TestStepsThatFailSayWhyAndLeaveNothing", "TestStepsShareACacheMountAsTheyAsk",
	"TestARebuiltTrustStoreLeavesNoCAInItsLayer", "TestACommitTakesASandboxInAnyState",
	// TestTemplatesStartReady builds a recipe, and the interpreter's server has tests of its own.
	"TestTheBaseRecipeBuilds", "TestTheInterpretersRecipeBuilds",
	"TestCodeInterpreterServesE2BsPackages", "TestOpenAIAgentsRunsACommandAndEditsAFile",
	// TestAModelWorksInAGuest has Go's client.
	"TestPythonsMCPClientFixesATestInForks", "TestAModelGetsPlotsFromTheInterpreter",
	// TestSandboxesAreOperatedFromATerminal lists what there is to prune.
	"TestPruneTakesOnlyWhatIsUnusedAndUnnamed",
	// Each feature that the manual shows has a test of its own.
	"TestTheManualsCommandsRun", "TestTheManualsGoRuns",
}

// needV2 run NumPy, which takes an x86-64-v2 CPU. AMD's host is one only on the instruction clock.
var needV2 = []string{"TestCodeInterpreterServesE2BsPackages", "TestTheInterpretersRecipeBuilds", "TestAModelGetsPlotsFromTheInterpreter"}

const (
	endToEnd     = "./tests"
	severalHosts = "./tests/hosts"

	shortLife = "TestShortLife"
	vmmTests  = "TestHost.*"
	mainTests = shortLife + "|" + vmmTests + "|TestGuestGetsItsCPUModel|TestForksCarryOnApart|TestRestoresSurviveLoad" +
		"|TestForksOfABusyGuestAreWhole|TestPauseRollbackAndSuspend|TestDoctorGoesThroughALifeAndTellsNoSecret"
)

// otherHosts says which tests of ./vmm and ./tests each kind runs on which host.
var otherHosts = map[string][]struct{ flags, tests string }{
	"lives": {
		{"--cpu intel", shortLife},
		{"--linux 6.1", shortLife},
	},
	"hosts": {
		{"--cpu intel --cpus 2", mainTests},
		{"--linux 6.1", mainTests},
		{"--linux 6.12", mainTests},
		{"--linux backports", mainTests},
		{"--cpu intel --linux 6.1", shortLife + "|" + vmmTests},
		{"--cpu intel --linux backports", shortLife + "|" + vmmTests},
		{"--cpu intel --cpus 2 --smt", "TestSandboxesGetWholeCoresWhereThereIsSMT"},
	},
}

// plan turns kinds of test into jobs.
type plan struct {
	*settings
	out string // the built tree
	// find lists the packages that have tests behind a tag.
	find func(tag string, patterns ...string) ([]*testPackage, error)
	// hasKVM reports whether this machine can run sandboxes itself.
	hasKVM func() bool

	jobs []*job
	// builds has the arguments of the go command that makes each program that jobs need.
	builds map[string][]string
}

func (p *plan) addKinds() error {
	p.builds = map[string][]string{}
	adders := map[string]func() error{
		"unit":    p.addUnit,
		"emulate": p.addEmulate,
		"host":    p.addHost,
		"lives":   func() error { return p.addOtherHosts("lives") },
		"hosts":   p.addHosts,
	}
	for _, kind := range p.kinds {
		if err := adders[kind](); err != nil {
			return err
		}
	}
	return nil
}

func (p *plan) addUnit() error {
	p.jobs = append(p.jobs,
		&job{name: "unit tests", request: request{Dir: ".", Args: []string{"go", "test", "-json", "-race", "./..."}, Env: []string{"CGO_ENABLED=1"}}},
		&job{name: "unit tests of guest/userland", request: request{Dir: "guest/userland", Args: []string{"go", "test", "-json", "./..."}}})
	return nil
}

func (p *plan) add(pkg *testPackage, where place, tests []string, subtests string, limit time.Duration) *job {
	j := testJob(pkg, where, tests, subtests, limit)
	p.jobs = append(p.jobs, j)
	p.builds[pkg.binary] = []string{"test", "-c", "-tags", pkg.tag, "-o", pkg.binary, pkg.dir}
	return j
}

func (p *plan) addEmulate() error {
	packages, err := p.find("emulate", "./...")
	if err != nil {
		return err
	}
	for _, pkg := range packages {
		if tests := pkg.matching("TestEmulated", p.affords); len(tests) > 0 {
			p.add(pkg, place{kind: native}, tests, "", 30*time.Minute)
		}
	}
	return nil
}

// addOnHost makes a job of each end-to-end test, so that hosts can share them. The tests
// of any other package are too short to be worth a process each.
func (p *plan) addOnHost(pkg *testPackage, where place, keep func(string) bool, subtests string) {
	if pkg.dir != endToEnd {
		if tests := pkg.matching("TestHost", keep); len(tests) > 0 {
			p.add(pkg, where, tests, subtests, p.limit())
		}
		return
	}
	for _, test := range pkg.matching("", keep) {
		where := where
		if where == (place{kind: emulated}) && slices.Contains(needV2, test) {
			where.flags = "--icount"
		}
		p.add(pkg, where, []string{test}, subtests, p.limit())
		if strings.Contains(test, "Example") {
			examples := filepath.Join(p.out, "fixtures", "examples") + "/"
			p.builds[examples] = []string{"build", "-o", examples, "./examples/..."}
		}
	}
}

func (p *plan) addHost() error {
	packages, err := p.find("host", p.packages...)
	if err != nil {
		return err
	}
	before := len(p.jobs)
	for _, pkg := range packages {
		where := place{kind: emulated, flags: p.emulate}
		// The other packages make namespaces and firewall rules, which this machine is spared.
		if p.emulate == "" && (pkg.dir == endToEnd || pkg.dir == "./vmm") && p.hasKVM() {
			where = place{kind: onKVM}
		}
		p.addOnHost(pkg, where, p.selects, p.subtests)
	}
	if len(p.jobs) == before {
		return fmt.Errorf("no host test in %s matches RUN=%s", strings.Join(p.packages, " "), p.tests)
	}
	return nil
}

func (p *plan) addOtherHosts(kind string) error {
	packages, err := p.find("host", "./vmm", endToEnd)
	if err != nil {
		return err
	}
	for _, host := range otherHosts[kind] {
		before := len(p.jobs)
		for _, pkg := range packages {
			p.addOnHost(pkg, place{kind: emulated, flags: host.flags}, regexp.MustCompile("^("+host.tests+")$").MatchString, "")
		}
		if len(p.jobs) == before {
			return fmt.Errorf("no test matches %s, which is meant for the host %s", host.tests, host.flags)
		}
	}
	return nil
}

// addHosts has the other kinds of host, and then what takes more than one host or release.
func (p *plan) addHosts() error {
	if err := p.addOtherHosts("hosts"); err != nil {
		return err
	}
	packages, err := p.find("emulate", severalHosts)
	if err != nil {
		return err
	}
	for _, pkg := range packages {
		for _, test := range pkg.tests {
			j := p.add(pkg, place{kind: native}, []string{test}, "", 2*time.Hour)
			j.Env = []string{"BULKHEAD_BUILT=" + p.out}
		}
	}
	return nil
}

// build makes one of the plan's programs, and returns the compiler's complaints.
func (p *plan) build(ctx context.Context, program string) ([]byte, error) {
	return exec.CommandContext(ctx, "go", p.builds[program]...).CombinedOutput()
}

// drop removes the jobs that run a program.
func (p *plan) drop(program string) {
	p.jobs = slices.DeleteFunc(p.jobs, func(j *job) bool { return j.Args[0] == program })
}
