// Command embed runs a script in a sandbox, and reads back the file that it wrote.
package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log"
	"os"
	"time"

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

	box, err := engine.Create(ctx, bulkhead.Spec{Memory: 128 << 20})
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, 5*time.Minute)
	defer cancel()
	out, err := box.Command(ctx, "sh", "-c", "uname -s; echo $((6 * 7)) > /tmp/answer").Output()
	if err != nil {
		return err
	}
	answer, err := fs.ReadFile(box.FS(), "tmp/answer")
	fmt.Printf("%s%s", out, answer)
	return err
}
