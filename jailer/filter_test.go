package jailer

import (
	"encoding/binary"
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
	"pgregory.net/rapid"
)

// call is struct seccomp_data, less the instruction pointer.
type call struct {
	arch, number uint32
	args         [6]uint64
}

func native(number uint32, args ...uint64) call {
	c := call{arch: auditArch, number: number}
	copy(c.args[:], args)
	return c
}

// interpret compiles rules, and returns what x/net's interpreter makes of a call.
func interpret(t require.TestingT, rules []Rule) (allowed func(call) bool) {
	filter, err := compile(rules)
	require.NoError(t, err)
	program := make([]bpf.Instruction, len(filter))
	for i, f := range filter {
		program[i] = bpf.RawInstruction{Op: f.Code, Jt: f.Jt, Jf: f.Jf, K: f.K}.Disassemble()
	}
	vm, err := bpf.NewVM(program)
	require.NoError(t, err)
	return func(c call) bool {
		// The interpreter is made for packets, so each word is big-endian.
		words := []uint32{c.number, c.arch, 0, 0}
		for _, a := range c.args {
			words = append(words, uint32(a), uint32(a>>32))
		}
		var data []byte
		for _, w := range words {
			data = binary.BigEndian.AppendUint32(data, w)
		}
		verdict, err := vm.Run(data)
		require.NoError(t, err)
		if verdict == unix.SECCOMP_RET_ALLOW {
			return true
		}
		require.Equal(t, unix.SECCOMP_RET_KILL_PROCESS, verdict)
		return false
	}
}

// means is what the documentation of Rule and Arg says.
func means(rules []Rule, c call) bool {
	return c.arch == auditArch && slices.ContainsFunc(rules, func(r Rule) bool {
		return r.Number == uintptr(c.number) && !slices.ContainsFunc(r.Args, func(a Arg) bool {
			value := c.args[a.Index]
			if a.Mask != 0 {
				value &= a.Mask
			}
			return !slices.Contains(a.Values, value)
		})
	})
}

func filterMeansItsRules(t *rapid.T) {
	// Small halves make values collide with each other and with call numbers.
	half := rapid.OneOf(rapid.Uint32Range(0, 3), rapid.Uint32Range(0, 40), rapid.Uint32())
	word := rapid.Custom(func(t *rapid.T) uint64 { return uint64(half.Draw(t, "high"))<<32 | uint64(half.Draw(t, "low")) })
	mask := rapid.OneOf(rapid.SampledFrom([]uint64{0, math.MaxUint32, math.MaxUint32 << 32, ^uint64(3)}), word)
	arg := rapid.Custom(func(t *rapid.T) Arg {
		a := Arg{Index: rapid.IntRange(0, 5).Draw(t, "index"), Mask: mask.Draw(t, "mask")}
		for _, v := range rapid.SliceOfN(word, 1, 5).Draw(t, "values") {
			a.Values = append(a.Values, v&a.mask())
		}
		return a
	})
	rule := rapid.Custom(func(t *rapid.T) Rule {
		return Rule{Number: uintptr(rapid.IntRange(0, 40).Draw(t, "number")), Args: rapid.SliceOfN(arg, 0, 3).Draw(t, "args")}
	})
	// Drawing the length makes programs too long for a short jump common.
	count := rapid.IntRange(1, 36).Draw(t, "count")
	rules := rapid.SliceOfN(rule, count, count).Draw(t, "rules")
	allowed := interpret(t, rules)

	for _, r := range rules {
		c := native(uint32(r.Number))
		noise := word.Draw(t, "noise")
		for _, a := range r.Args {
			c.args[a.Index] = noise&^a.mask() | rapid.SampledFrom(a.Values).Draw(t, "value")
		}
		near := []call{c, c, c, c, c, c}
		near[1].arch = unix.AUDIT_ARCH_I386
		near[2].number |= firstForeignCall
		near[3].number++
		near[4].number--
		near[5].args[rapid.IntRange(0, 5).Draw(t, "changed")] ^= 1 << rapid.IntRange(0, 63).Draw(t, "bit")
		for _, c := range near {
			if got, want := allowed(c), means(rules, c); got != want {
				t.Fatalf("the filter allows %+v: %v, and the rules: %v", c, got, want)
			}
		}
	}
}

func TestFilterMeansItsRules(t *testing.T) { rapid.Check(t, filterMeansItsRules) }

func FuzzFilterMeansItsRules(f *testing.F) {
	for _, step := range []byte{0, 3, 37} {
		seed := make([]byte, 16<<10)
		for i := range seed {
			seed[i] = byte(i) * step
		}
		f.Add(seed)
	}
	f.Fuzz(rapid.MakeFuzz(filterMeansItsRules))
}

func TestFailedArgumentIsNotTakenForACallNumber(t *testing.T) {
	allowed := interpret(t, []Rule{{Number: 1, Args: []Arg{{Values: []uint64{9}}}}, {Number: 2}})
	assert.True(t, allowed(native(1, 9)))
	assert.False(t, allowed(native(1, 2)))
	assert.False(t, allowed(native(1, 2<<32|9)))
}

func TestJumpsOfEveryLengthNearTheShortLimitLand(t *testing.T) {
	var values []uint64
	for n := range uint64(270) {
		values = append(values, 1000+n)
		if n < 235 {
			continue
		}
		allowed := interpret(t, []Rule{{Number: 1, Args: []Arg{{Values: values}}}, {Number: 2}})
		for v := uint64(999); v <= 1001+n; v++ {
			require.Equal(t, slices.Contains(values, v), allowed(native(1, v)), "value %d of %d", v, len(values))
		}
		require.True(t, allowed(native(2)))
		require.False(t, allowed(native(3)))
		require.False(t, allowed(native(1, 1<<32|1000)))
		require.False(t, allowed(call{arch: unix.AUDIT_ARCH_I386, number: 2}))
	}
}

func TestBadRulesAreRefused(t *testing.T) {
	pin := func(a Arg) []Rule { return []Rule{{Name: "read", Args: []Arg{a}}} }
	for want, rules := range map[string][]Rule{
		"no call is allowed":             nil,
		"belongs to another ABI":         {{Number: firstForeignCall}},
		"argument 6 is not from 0 to 5":  pin(Arg{Index: 6, Values: []uint64{0}}),
		"argument -1 is not from 0 to 5": pin(Arg{Index: -1, Values: []uint64{0}}),
		"has no allowed value":           pin(Arg{}),
		"has bits outside the mask":      pin(Arg{Mask: 1, Values: []uint64{2}}),
		"the kernel takes 4096":          pin(Arg{Values: make([]uint64, 4096)}),
	} {
		_, err := compile(rules)
		assert.ErrorContains(t, err, want)
	}
}
