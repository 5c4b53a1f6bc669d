// Embedding is a small tensor runtime on top of the allocator. Two ranks on the host back end take three steps of gradient descent.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/local"
	"github.com/segalloc/segalloc/device"
)

func main() {
	weights, err := run(context.Background())
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(weights)
}

// run returns the weights of each rank.
func run(ctx context.Context) (weights [2][]float32, err error) {
	devices, err := segalloc.OpenAll(segalloc.Host, len(weights))
	if err != nil {
		return weights, err
	}
	defer func() { err = errors.Join(err, devices.Close()) }()
	ranks, err := local.New(ctx, devices.Hooks())
	if err != nil {
		return weights, err
	}
	err = ranks.Each(ctx, func(ctx context.Context, c *comm.Comm) (err error) {
		weights[c.Rank()], err = train(ctx, c)
		return err
	})
	return weights, errors.Join(err, ranks.Close(ctx))
}

func train(ctx context.Context, c *comm.Comm) ([]float32, error) {
	mem := c.Allocator()
	engine := Engine{mem: mem, stream: mem.DefaultStream()}
	copier, err := mem.NewStream()
	if err != nil {
		return nil, err
	}
	weights, err := engine.Load(copier, []float32{10, 20})
	if err != nil {
		return nil, err
	}
	for range 3 {
		err := engine.Step(device.MiB, func(e Engine) error {
			gradient, err := e.Load(copier, []float32{1, float32(c.Rank())})
			if err != nil {
				return err
			}
			if err := e.AllReduce(ctx, c, gradient); err != nil {
				return err
			}
			return e.AddScaled(weights, -0.5, gradient)
		})
		if err != nil {
			return nil, err
		}
	}
	return engine.Read(ctx, weights)
}
