package xla_test

import (
	"context"
	"fmt"

	"github.com/gomlx/compute/dtypes"
	"github.com/gomlx/go-xla/pjrt"
	"github.com/gomlx/go-xla/types/shapes"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/contrib/gomlx/xla"
)

func Example() {
	ctx := context.Background()
	mem, err := segalloc.Open(segalloc.CUDA, 0)
	check(err)
	client, err := xla.NewClient(mem.Allocator, "") // go-xla's "cuda" plug-in, or give a path
	check(err)
	program, err := client.PJRT().Compile().WithStableHLO([]byte(`
		func.func @main(%x: tensor<4xi8>) -> tensor<4xi8> {
			%0 = stablehlo.add %x, %x : tensor<4xi8>
			return %0 : tensor<4xi8>
		}`)).Done()
	check(err)

	block, err := mem.Alloc(4, nil)
	check(err)
	check(mem.DefaultStream().Upload(block, []byte{1, 2, 3, 4}))
	view, err := client.View(ctx, block, shapes.Make(dtypes.Int8, 4), nil)
	check(err)
	outputs, err := client.Execute(ctx, program, view.Buffer())
	check(err)
	check(view.Close())
	check(mem.Free(block))

	doubled, _, err := pjrt.BufferToArray[int8](outputs[0])
	check(err)
	fmt.Println(doubled)

	check(outputs[0].Destroy())
	check(program.Destroy())
	check(client.Close())
	check(mem.Close())
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}
