package parallel

import (
	"context"
	"errors"
	"fmt"
	"reflect"

	"github.com/gomlx/compute"
	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/core/tensors"
	"github.com/gomlx/gomlx/ml/model"
	"github.com/gomlx/gomlx/ml/train"
	"github.com/gomlx/gomlx/ml/train/metric"
	"github.com/gomlx/gomlx/ml/train/optimizer"

	"github.com/segalloc/segalloc/comm"
)

// GoMLX's trainer makes one graph of a whole step, and a graph cannot call a communicator. So the trainer gets an optimizer that only
// packs the gradients into buckets, which leave the graph as logged nodes. The real optimizer then runs in a second graph.

// Trainer is GoMLX's trainer, with each step taken together with the other ranks. It is for one goroutine.
//
// Before the first step every rank gets rank 0's variables, except the state of the random number generator. A step then
// applies the mean of the ranks' gradients, with rank 0's learning rate, so the trainable variables stay equal. Metrics, and other
// variables that the model changes, such as the averages of batch normalization, are each rank's own.
//
// GoMLX writes the gradients into buffers of about 32 MiB, the communicator averages those in place, and a second graph applies them.
//
// All ranks must take the same number of steps, and all steps must train the same variables. The shapes of the batches may differ.
type Trainer struct {
	*train.Trainer

	group   *group
	split   *splitOptimizer
	ctx     context.Context // It is nil except during a step, or during a run of a loop.
	buckets []*tensors.Tensor
	steps   int // This many steps have passed since the last update.
}

// NewTrainer is train.NewTrainer for a rank of c, whose allocator must be the one that the back end uses.
// The optimizer must take gradients, as all of GoMLX's own do.
func NewTrainer[ModelFn train.ModelFnCompatible](c *comm.Comm, backend compute.Backend, store *model.Store,
	modelFn ModelFn, lossFn train.LossFn, opt optimizer.Interface, trainMetrics, evalMetrics []metric.Interface) *Trainer {
	t := &Trainer{group: newGroup(c, backend)}
	t.split = &splitOptimizer{Interface: opt, trainer: t}
	t.Trainer = train.NewTrainer(backend, store, after(modelFn, t.modelBuilt), lossFn, t.split, trainMetrics, evalMetrics)
	t.OnExecCreation(func(exec *model.Exec, kind train.GraphType) {
		if kind == train.TrainType {
			exec.SetNodeLogger(t.takeBuckets(exec.GetNodeLogger()))
		}
	})
	return t
}

// after returns a model function that calls modelFn, and then built with its graph. GoMLX takes model functions of dozens of types.
func after[ModelFn train.ModelFnCompatible](modelFn ModelFn, built func(*graph.Graph)) ModelFn {
	inner := reflect.ValueOf(modelFn)
	return reflect.MakeFunc(inner.Type(), func(arguments []reflect.Value) []reflect.Value {
		results := inner.Call(arguments)
		switch last := arguments[len(arguments)-1].Interface().(type) {
		case *graph.Graph:
			built(last)
		case *graph.Node:
			built(last.Graph())
		case []*graph.Node:
			built(last[0].Graph())
		}
		return results
	}).Interface().(ModelFn)
}

// modelBuilt shares the model's variables, which exist only once its graph has been built, before the first training graph runs.
func (t *Trainer) modelBuilt(g *graph.Graph) {
	switch {
	case t.ctx == nil || !t.Store().IsTraining(g):
	case t.group.hasShared():
		check(t.group.checkShared(t.Store(), g))
	default:
		check(t.group.share(t.ctx, t.Store(), g))
	}
}

// check panics with an error, which is how a function that builds a graph fails. GoMLX returns the error.
func check(err error) {
	if err != nil {
		panic(err)
	}
}

var errBypassed = errors.New("parallel: GoMLX's own trainer and loop would update no variable: train with the methods of parallel.Trainer and parallel.Loop")

// takeBuckets returns a logger that keeps the buckets, and passes the other logged nodes on.
func (t *Trainer) takeBuckets(next graph.LoggerFn) graph.LoggerFn {
	return func(g *graph.Graph, messages []string, values []*tensors.Tensor, nodes []graph.NodeId) {
		if t.ctx == nil {
			panic(errBypassed) // A logger has no other way to fail.
		}
		var otherMessages []string
		var otherValues []*tensors.Tensor
		var otherNodes []graph.NodeId
		for i, message := range messages {
			if message == bucketMessage {
				t.buckets = append(t.buckets, values[i])
				continue
			}
			otherMessages = append(otherMessages, message)
			otherValues = append(otherValues, values[i])
			otherNodes = append(otherNodes, nodes[i])
		}
		if next != nil {
			next(g, otherMessages, otherValues, otherNodes)
		}
	}
}

// TrainStep takes one step with the other ranks, and returns the metrics of this rank's batch.
// If it fails, so does the group, since the other ranks would wait for this one.
func (t *Trainer) TrainStep(ctx context.Context, batch train.Batch) ([]*tensors.Tensor, error) {
	return t.train(ctx, func() ([]*tensors.Tensor, error) {
		metrics, err := t.Trainer.TrainStep(batch)
		if err != nil {
			return nil, err
		}
		return metrics, t.finishStep()
	})
}

// train lets steps take steps, each of which it must finish.
func (t *Trainer) train(ctx context.Context, steps func() ([]*tensors.Tensor, error)) ([]*tensors.Tensor, error) {
	defer func(outer context.Context) { t.ctx = outer }(t.ctx)
	t.ctx = ctx
	metrics, err := steps()
	if err != nil {
		t.group.comm.Fail(err)
		return nil, err
	}
	return metrics, nil
}

// finishStep averages the buckets and applies them, unless the step has only accumulated gradients.
func (t *Trainer) finishStep() error {
	buckets := t.buckets
	t.buckets = nil
	t.steps++
	if len(buckets) == 0 && t.steps < t.NumAccumulatingSteps() {
		return nil
	}
	t.steps = 0
	if len(buckets) != len(t.split.layout.buckets) || len(buckets) == 0 {
		return errors.New("parallel: the gradients have not arrived: a node logger of the program's must pass on the messages that it does not know")
	}
	err := t.group.combine(t.ctx, t.split.layout, buckets)
	if err == nil {
		err = t.split.apply(buckets)
	}
	for _, b := range buckets {
		err = errors.Join(err, b.FinalizeAll())
	}
	if err != nil {
		return fmt.Errorf("parallel: %w", err)
	}
	return nil
}
