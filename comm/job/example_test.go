package job_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/segalloc/segalloc/comm/job"
)

func ExampleJoin() {
	env, err := job.FromEnv()
	if errors.Is(err, job.ErrNoLauncher) {
		env = job.Env{Size: 1}
	} else if err != nil {
		log.Fatal(err)
	}
	j, err := job.Join(context.Background(), env)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println("rank", j.Rank(), "of", j.Size())
	if err := j.Close(); err != nil {
		log.Fatal(err)
	}
	// Output: rank 0 of 1
}
