// Command probe is what "bulkhead verify" runs in guests and in jails. It makes the
// ordinary calls that it is told to, and reports what came of them. It judges nothing.
//
//	probe serve                      take actions over TCP, in a guest
//	probe plain ACTION [ARG]...      take one action
//	probe jailed ACTION [ARG]...     the same in a jail, under the VMM's filter
//	probe unfiltered ACTION [ARG]... the same, with every call allowed
//
// As a guest's first process it stands in for the agent.
//
//go:debug containermaxprocs=0
//go:debug updatemaxprocs=0
//go:debug decoratemappings=0
package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"

	"github.com/bulkhead-vm/bulkhead/internal/egress/gatewayfilter"
	"github.com/bulkhead-vm/bulkhead/internal/monitor/vmmfilter"
	"github.com/bulkhead-vm/bulkhead/jailer"
)

func main() {
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "probe:", err)
		os.Exit(1)
	}
}

func run(args []string) (err error) {
	switch {
	case os.Args[0] == "/init" && os.Getpid() == 1:
		return impersonate()
	case len(args) == 1 && args[0] == "serve":
		return serve()
	case len(args) < 2:
		return errors.New(`this program is for "bulkhead verify"`)
	case args[0] == "jailed":
		startEarlyThread()
		err = jailer.Enter(vmmfilter.Rules())
	case args[0] == "gateway":
		err = jailer.Enter(gatewayfilter.Rules())
	case args[0] == "unfiltered":
		err = jailer.Enter(everyCall())
	default:
		startEarlyThread()
	}
	if err != nil {
		return err
	}
	return json.NewEncoder(os.Stdout).Encode(take(args[1:]))
}

// everyCall leaves the jail's other layers to stand alone.
func everyCall() (rules []jailer.Rule) {
	for number := range uintptr(463) {
		rules = append(rules, jailer.Rule{Number: number})
	}
	return rules
}

// serve takes one action on each connection, so that a fork of it can be asked too.
func serve() error {
	listener, err := net.Listen("tcp4", "127.0.0.1:1")
	if err != nil {
		return err
	}
	fmt.Println("ready")
	for {
		conn, err := listener.Accept()
		if err != nil {
			return err
		}
		go func() {
			defer conn.Close()
			var args []string
			if json.NewDecoder(conn).Decode(&args) == nil && len(args) > 0 {
				_ = json.NewEncoder(conn).Encode(take(args)) // the caller may have given up
			}
		}()
	}
}

type outcome struct {
	Output []byte
	Error  string
}

func take(args []string) outcome {
	if args[0] == "contained" {
		return contained(args[1], args[2:])
	}
	action := hostActions[args[0]]
	if action == nil {
		action = networkActions[args[0]]
	}
	output, err := action(args[1:])
	if err != nil {
		return outcome{[]byte(output), err.Error()}
	}
	return outcome{Output: []byte(output)}
}
