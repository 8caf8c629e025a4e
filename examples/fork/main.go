// Command fork sets a sandbox up once, and tries several fixes in copies of it.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"sync"

	"github.com/bulkhead-vm/bulkhead"
)

func main() {
	if err := run(context.Background()); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context) (err error) {
	engine, err := bulkhead.Open(bulkhead.Config{StateDir: os.Getenv("BULKHEAD_STATE")})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, engine.Close()) }()

	box, err := engine.Create(ctx, bulkhead.Spec{Memory: 128 << 20, Dir: "/work"})
	if err != nil {
		return err
	}
	if err := box.Command(ctx, "sh", "-c", "echo 40 > count").Run(); err != nil {
		return err
	}

	fixes := []string{"1", "2", "3"}
	forks, err := box.Fork(ctx, len(fixes))
	if err != nil {
		return err
	}
	results := make([]error, len(fixes))
	var attempts sync.WaitGroup
	for i, fork := range forks {
		attempts.Go(func() {
			const script = `read n < count; echo $((n + $1)) > count; read n < count; test $n = 42`
			results[i] = fork.Command(ctx, "sh", "-c", script, "fix", fixes[i]).Run()
		})
	}
	attempts.Wait()

	for i, result := range results {
		if _, failed := errors.AsType[*bulkhead.ExitError](result); result != nil && !failed {
			return result
		}
		fmt.Printf("adding %s passes: %t\n", fixes[i], result == nil)
	}
	return nil
}
