package parallel

import (
	"context"
	"fmt"
	"math"

	"github.com/gomlx/gomlx/core/tensors"
	"github.com/gomlx/gomlx/ml/train"
	"github.com/gomlx/gomlx/ml/train/optimizer"
)

// Loop is GoMLX's loop for a [Trainer]. Attach hooks and progress bars to the embedded one; they see the
// variables as they are after each step's update. If a run fails, so does the group, since the other ranks would wait for this one.
type Loop struct {
	*train.Loop
	trainer *Trainer
}

// NewLoop is train.NewLoop.
func (t *Trainer) NewLoop() Loop {
	const first = math.MinInt
	loop := train.NewLoop(t.Trainer)
	loop.OnStep("parallel", first, func(*train.Loop, []*tensors.Tensor) error { return t.finishStep() })
	return Loop{loop, t}
}

// RunSteps is [train.Loop.RunSteps].
func (l Loop) RunSteps(ctx context.Context, data train.Dataset, steps int) ([]*tensors.Tensor, error) {
	return l.trainer.train(ctx, func() ([]*tensors.Tensor, error) { return l.Loop.RunSteps(data, steps) })
}

// RunToGlobalStep is [train.Loop.RunToGlobalStep]. Every rank counts from rank 0's step, so only rank 0 need have read a checkpoint.
func (l Loop) RunToGlobalStep(ctx context.Context, data train.Dataset, target int) ([]*tensors.Tensor, error) {
	return l.trainer.train(ctx, func() ([]*tensors.Tensor, error) {
		if err := l.takeStepOfRank0(ctx); err != nil {
			return nil, fmt.Errorf("parallel: %w", err)
		}
		return l.Loop.RunToGlobalStep(data, target)
	})
}

// takeStepOfRank0 sets the global step and the loop's own count of steps to rank 0's.
func (l Loop) takeStepOfRank0(ctx context.Context) error {
	all, err := l.trainer.group.comm.Exchange(ctx, fmt.Appendln(nil, l.trainer.GlobalStep(), l.LoopStep))
	if err != nil {
		return err
	}
	var globalStep int64
	if _, err := fmt.Sscan(string(all[0]), &globalStep, &l.LoopStep); err != nil {
		return err
	}
	return optimizer.GetGlobalStepVar(l.trainer.Store()).SetValue(tensors.FromScalar(globalStep))
}

// RunEpochs is [train.Loop.RunEpochs]. Every rank's data must have the same number of batches.
func (l Loop) RunEpochs(ctx context.Context, data train.Dataset, epochs int) ([]*tensors.Tensor, error) {
	return l.trainer.train(ctx, func() ([]*tensors.Tensor, error) { return l.Loop.RunEpochs(data, epochs) })
}
