package jailer

import (
	"errors"
	"fmt"
	"math"
	"slices"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

// Rule allows a system call. A filter is a list of rules, and kills the whole
// process on a call that none allows, or that comes through another ABI. Several
// rules for one call are alternatives.
//
// Put the busiest calls that have Args first: the first two are tested before
// the others are searched. The kernel caches the verdict on calls without Args.
type Rule struct {
	// Name is the call's name, for people.
	Name string
	// Number is the call's number, such as unix.SYS_READ.
	Number uintptr
	// Args must all hold. With none, any arguments are allowed.
	Args []Arg
	// Reason says why the call is needed.
	Reason string
}

// Arg pins an argument of a system call.
type Arg struct {
	// Index says which argument, from 0 to 5.
	Index int
	// Mask selects the bits to compare. Zero means all 64.
	Mask uint64
	// Values lists what those bits may be.
	Values []uint64
}

// Allow makes a rule.
func Allow(name string, number uintptr, reason string, args ...Arg) Rule {
	return Rule{Name: name, Number: number, Args: args, Reason: reason}
}

// Is pins an argument to a list of values.
func Is(index int, values ...uint64) Arg { return Arg{Index: index, Values: values} }

// Only pins an argument to any combination of bits.
func Only(index int, bits uint64) Arg { return Arg{Index: index, Mask: ^bits, Values: []uint64{0}} }

func (a Arg) mask() uint64 {
	if a.Mask == 0 {
		return math.MaxUint64
	}
	return a.Mask
}

func (r *Rule) check() error {
	if r.Number >= firstForeignCall {
		return fmt.Errorf("rule %q: number %#x belongs to another ABI", r.Name, r.Number)
	}
	for _, a := range r.Args {
		if a.Index < 0 || a.Index > 5 {
			return fmt.Errorf("rule %q: argument %d is not from 0 to 5", r.Name, a.Index)
		}
		if len(a.Values) == 0 {
			return fmt.Errorf("rule %q: argument %d has no allowed value", r.Name, a.Index)
		}
		for _, v := range a.Values {
			if v&^a.mask() != 0 {
				return fmt.Errorf("rule %q: value %#x of argument %d has bits outside the mask %#x", r.Name, v, a.Index, a.Mask)
			}
		}
	}
	return nil
}

// Offsets in struct seccomp_data, of linux/seccomp.h. Arguments are little-endian.
const (
	offsetNumber = 0
	offsetArch   = 4
	offsetArgs   = 16
)

const hotCalls = 2

// compile turns rules into a seccomp program.
func compile(rules []Rule) ([]unix.SockFilter, error) {
	numbers := make([]uint32, 0, len(rules))
	for i := range rules {
		if err := rules[i].check(); err != nil {
			return nil, err
		}
		if n := uint32(rules[i].Number); !slices.Contains(numbers, n) {
			numbers = append(numbers, n)
		}
	}
	hot := min(hotCalls, len(numbers))
	slices.Sort(numbers[hot:])

	a := assembler{rules: rules, program: make([]unix.SockFilter, 0, 256)}
	a.kill = a.emit(bpf.RetConstant{Val: unix.SECCOMP_RET_KILL_PROCESS}.Assemble())
	a.allow = a.emit(bpf.RetConstant{Val: unix.SECCOMP_RET_ALLOW}.Assemble())
	a.chain(numbers[:hot], a.search(numbers[hot:]))
	dispatch := a.load(offsetNumber, math.MaxUint32)
	a.branch(bpf.JumpEqual, auditArch, dispatch, a.kill)
	a.load(offsetArch, math.MaxUint32)

	switch {
	case a.err != nil:
		return nil, a.err
	case len(rules) == 0:
		return nil, errors.New("no call is allowed, not even exit; give some rules")
	case len(a.program) > unix.BPF_MAXINSNS:
		return nil, fmt.Errorf("the rules need %d instructions and the kernel takes %d", len(a.program), unix.BPF_MAXINSNS)
	}
	slices.Reverse(a.program)
	return a.program, nil
}

// assembler writes a program from its end to its start. BPF jumps only forwards,
// so every target is known by the time a jump to it is written.
type assembler struct {
	rules       []Rule
	program     []unix.SockFilter
	allow, kill label
	err         error
}

// label is an instruction's distance from the end of the program.
type label int

func (a *assembler) emit(i bpf.RawInstruction, err error) label {
	if err != nil {
		a.err = err
	}
	a.program = append(a.program, unix.SockFilter{Code: i.Op, Jt: i.Jt, Jf: i.Jf, K: i.K})
	return label(len(a.program) - 1)
}

// skip is how many instructions the next one written must skip to reach to.
func (a *assembler) skip(to label) int { return len(a.program) - 1 - int(to) }

// load reads a word and falls through to what was written last.
func (a *assembler) load(offset, mask uint32) label {
	if mask != math.MaxUint32 {
		a.emit(bpf.ALUOpConstant{Op: bpf.ALUOpAnd, Val: mask}.Assemble())
	}
	return a.emit(bpf.LoadAbsolute{Off: offset, Size: 4}.Assemble())
}

func (a *assembler) branch(test bpf.JumpTest, value uint32, yes, no label) label {
	// A branch reaches 255 instructions, less the room for the other relay.
	for _, to := range [...]*label{&yes, &no} {
		if a.skip(*to) >= math.MaxUint8 {
			*to = a.emit(bpf.Jump{Skip: uint32(a.skip(*to))}.Assemble())
		}
	}
	return a.emit(bpf.JumpIf{Cond: test, Val: value, SkipTrue: uint8(a.skip(yes)), SkipFalse: uint8(a.skip(no))}.Assemble())
}

// search bisects sorted call numbers. That matters most at start-up, when the
// kernel runs the program for every call that exists to fill its cache.
func (a *assembler) search(numbers []uint32) label {
	if len(numbers) <= 4 {
		return a.chain(numbers, a.kill)
	}
	middle := len(numbers) / 2
	upper, lower := a.search(numbers[middle:]), a.search(numbers[:middle])
	return a.branch(bpf.JumpGreaterOrEqual, numbers[middle], upper, lower)
}

// chain tests call numbers in turn.
func (a *assembler) chain(numbers []uint32, otherwise label) label {
	for _, n := range slices.Backward(numbers) {
		otherwise = a.branch(bpf.JumpEqual, n, a.call(n), otherwise)
	}
	return otherwise
}

// call tries each rule for one call. It always ends in a verdict, so no test of
// a call's number ever sees an argument in its place.
func (a *assembler) call(number uint32) label {
	fail := a.kill
	for i := len(a.rules) - 1; i >= 0; i-- {
		if uint32(a.rules[i].Number) != number {
			continue
		}
		pass := a.allow
		for _, arg := range slices.Backward(a.rules[i].Args) {
			pass = a.argument(arg, pass, fail)
		}
		fail = pass
	}
	return fail
}

// argument compares one 32-bit half at a time. Neighbouring values that have the
// same upper half share one test of it.
func (a *assembler) argument(arg Arg, pass, fail label) label {
	offset := uint32(offsetArgs + 8*arg.Index)
	maskHigh, maskLow := uint32(arg.mask()>>32), uint32(arg.mask())
	for i := len(arg.Values) - 1; i >= 0; {
		high, next := arg.Values[i]>>32, fail
		for ; i >= 0 && arg.Values[i]>>32 == high; i-- {
			next = a.branch(bpf.JumpEqual, uint32(arg.Values[i]), pass, next)
		}
		next = a.load(offset, maskLow)
		if maskHigh != 0 {
			a.branch(bpf.JumpEqual, uint32(high), next, fail)
			next = a.load(offset+4, maskHigh)
		}
		fail = next
	}
	return fail
}
