package parallel

import (
	"context"
	"errors"
	"iter"
	"testing"

	"github.com/gomlx/compute"
	"github.com/gomlx/compute/dtypes"
	"github.com/gomlx/compute/gobackend"
	"github.com/gomlx/compute/shapes"
	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/core/tensors"
	"github.com/gomlx/gomlx/ml/layers"
	"github.com/gomlx/gomlx/ml/model"
	"github.com/gomlx/gomlx/ml/train"
	"github.com/gomlx/gomlx/ml/train/loss"
	"github.com/gomlx/gomlx/ml/train/optimizer"
	"github.com/gomlx/gomlx/ml/train/optimizer/cosineschedule"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/local"
	"github.com/segalloc/segalloc/contrib/gomlx/example/transformer"
	"github.com/segalloc/segalloc/contrib/gomlx/internal/gomlxtest"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Run(func() { gomlxtest.Main(m) }) }

// These tests compute with GoMLX's back end for the CPU, whose buffers are copied through blocks of host memory.

type modelFn = func(*model.Scope, *graph.Node) *graph.Node

// recipe is a way to train.
type recipe struct {
	model      modelFn
	loss       train.LossFn
	data       func(firstRow, rows int) train.Dataset
	optimizer  func() optimizer.Interface
	accumulate int
}

func seeded(seed int) *model.Store {
	store := model.NewStore()
	store.SetParam(model.ParamInitialSeed, int64(seed))
	return store
}

func onCPU(t *testing.T) compute.Backend {
	backend, err := gobackend.New("")
	require.NoError(t, err)
	t.Cleanup(backend.Finalize)
	return backend
}

// trainerOnCPU gives each rank other initial values.
func trainerOnCPU(t *testing.T, c *comm.Comm, r recipe) *Trainer {
	trainer := NewTrainer(c, onCPU(t), seeded(1+c.Rank()), r.model, r.loss, r.optimizer(), nil, nil)
	trainer.group.inPlace = func(ctx context.Context, buffers []compute.Buffer, ops []comm.Op) error {
		scope, stream := c.Allocator().NewScope(""), c.Allocator().DefaultStream()
		defer func() { assert.NoError(t, scope.Free()) }()
		data, blocks := make([][]byte, len(buffers)), make([]alloc.Block, len(buffers))
		for i, b := range buffers {
			flat, err := b.Data()
			require.NoError(t, err)
			data[i] = dtypes.UnsafeByteSliceFromAny(flat)
			blocks[i], err = scope.Alloc(device.Size(len(data[i])), nil)
			require.NoError(t, errors.Join(err, stream.Upload(blocks[i], data[i])))
		}
		err := trainer.group.run(ctx, blocks, ops)
		for i, b := range blocks {
			err = errors.Join(err, stream.Download(ctx, data[i], b))
		}
		return err
	}
	return trainer
}

func onTwoRanks(t *testing.T, f func(context.Context, *comm.Comm) error) error {
	devices, err := segalloc.OpenAll(segalloc.Host, 2)
	require.NoError(t, err)
	defer func() { _ = devices.Close() }() // It reports a group that a test has made fail.
	ranks, err := local.New(t.Context(), devices.Hooks())
	require.NoError(t, err)
	return ranks.Each(t.Context(), f)
}

// weights returns the trainable variables' values by path.
func weights(store *model.Store) map[string][]float32 {
	all := map[string][]float32{}
	for v := range store.IterVariables() {
		if v.Trainable && v.DType() == dtypes.Float32 {
			all[v.Path()] = tensors.MustCopyFlatData[float32](v.MustValue())
		}
	}
	return all
}

// line is points of y = 3x + 1.
type line struct{ firstRow, rows int }

func lineData(firstRow, rows int) train.Dataset { return line{firstRow, rows} }
func (line) Name() string                       { return "line" }

func (l line) batch(step int) train.Batch {
	var x, y [][]float32
	for row := range l.rows {
		at := float32((l.firstRow+row+step)%5) / 5
		x, y = append(x, []float32{at}), append(y, []float32{3*at + 1})
	}
	return train.Batch{Inputs: []*tensors.Tensor{tensors.FromValue(x)}, Labels: []*tensors.Tensor{tensors.FromValue(y)}}
}

func (l line) Iter() iter.Seq2[train.Batch, error] {
	return func(yield func(train.Batch, error) bool) {
		step := 0
		for yield(l.batch(step), nil) {
			step++
		}
	}
}

func mlp(scope *model.Scope, x *graph.Node) *graph.Node {
	hidden := layers.NewDense(scope.In("hidden"), x, 8).WithBias(true).Done()
	return layers.NewDense(scope.In("out"), graph.Tanh(hidden), 1).WithBias(true).Done()
}

func adam() optimizer.Interface { return optimizer.Adam().LearningRate(0.05).Done() }
func sgd() optimizer.Interface {
	return optimizer.StochasticGradientDescent().WithLearningRate(0.1).Done()
}

func fitting(m modelFn) recipe {
	return recipe{model: m, loss: loss.MeanSquaredError, data: lineData, optimizer: adam}
}

func TestTwoRanksTrainAsOneDoesOnBothBatches(t *testing.T) {
	accumulating := fitting(mlp)
	accumulating.accumulate = 3
	for name, r := range map[string]recipe{
		"Adam":                  fitting(mlp),
		"accumulated gradients": accumulating,
		"a schedule of learning rates": fitting(func(scope *model.Scope, x *graph.Node) *graph.Node {
			cosineschedule.New(scope, x.Graph(), dtypes.Float32).LearningRate(0.1).PeriodSteps(8).Done()
			return mlp(scope, x)
		}),
		"weights that are clipped after each update": fitting(func(scope *model.Scope, x *graph.Node) *graph.Node {
			slope := scope.VariableWithValue("slope", float32(0))
			train.AddPerStepUpdateGraphFn(scope, x.Graph(), func(_ *model.Scope, g *graph.Graph) {
				slope.SetNodeValue(graph.MinScalar(slope.NodeValue(g), 0.1))
			})
			return graph.Mul(x, slope.NodeValue(x))
		}),
		"two types of weight": fitting(func(scope *model.Scope, x *graph.Node) *graph.Node {
			offset := scope.VariableWithValue("offset", float64(0.5)).NodeValue(x)
			return graph.Add(mlp(scope, x), graph.ConvertDType(offset, dtypes.Float32))
		}),
		"a transformer": {
			model: transformer.Model{Layers: 1, Width: 64}.Logits, loss: transformer.Loss, optimizer: sgd,
			data: func(firstRow, rows int) train.Dataset { return transformer.Data{FirstRow: firstRow, Rows: rows} },
		},
	} {
		t.Run(name, func(t *testing.T) {
			const steps = 6
			alone := train.NewTrainer(onCPU(t), seeded(1), r.model, r.loss, r.optimizer(), nil, nil)
			if r.accumulate > 0 {
				require.NoError(t, alone.AccumulateGradients(r.accumulate))
			}
			_, err := train.NewLoop(alone).RunSteps(r.data(0, 2), steps)
			require.NoError(t, err)

			var got [2]map[string][]float32
			require.NoError(t, onTwoRanks(t, func(ctx context.Context, c *comm.Comm) error {
				trainer := trainerOnCPU(t, c, r)
				if r.accumulate > 0 {
					assert.NoError(t, trainer.AccumulateGradients(r.accumulate))
				}
				if _, err := trainer.NewLoop().RunSteps(ctx, r.data(c.Rank(), 1), steps); err != nil {
					return err
				}
				assert.Equal(t, alone.GlobalStep(), trainer.GlobalStep())
				got[c.Rank()] = weights(trainer.Store())
				return nil
			}))
			assert.Equal(t, got[0], got[1])
			require.NotEmpty(t, got[0])
			for path, want := range weights(alone.Store()) {
				assert.InDeltaSlice(t, want, got[0][path], 1e-4, path)
			}
		})
	}
}

func TestAnOptimizersStateComesFromRank0(t *testing.T) {
	var got [2]map[string][]float32
	require.NoError(t, onTwoRanks(t, func(ctx context.Context, c *comm.Comm) error {
		trainer := trainerOnCPU(t, c, fitting(mlp))
		if c.Rank() == 0 { // This stands for a checkpoint that only rank 0 has read.
			earlier := train.NewTrainer(trainer.Backend(), trainer.Store(), mlp, loss.MeanSquaredError, adam(), nil, nil)
			_, err := earlier.TrainStep(line{0, 3}.batch(0))
			require.NoError(t, err)
		}
		_, err := trainer.TrainStep(ctx, line{c.Rank(), 1 + c.Rank()}.batch(0))
		assert.EqualValues(t, 2, trainer.GlobalStep())
		got[c.Rank()] = weights(trainer.Store())
		return err
	}))
	assert.Equal(t, got[0], got[1])
}

func TestEveryRankCountsToAGlobalStepFromRank0s(t *testing.T) {
	var got [2]map[string][]float32
	require.NoError(t, onTwoRanks(t, func(ctx context.Context, c *comm.Comm) error {
		trainer := trainerOnCPU(t, c, fitting(mlp))
		if c.Rank() == 0 { // This stands for a checkpoint that only rank 0 has read.
			earlier := train.NewTrainer(trainer.Backend(), trainer.Store(), mlp, loss.MeanSquaredError, adam(), nil, nil)
			_, err := train.NewLoop(earlier).RunSteps(line{0, 3}, 3)
			require.NoError(t, err)
		}
		loop := trainer.NewLoop()
		var steps []int
		loop.OnStep("record", 0, func(loop *train.Loop, _ []*tensors.Tensor) error {
			steps = append(steps, loop.LoopStep)
			return nil
		})
		_, err := loop.RunToGlobalStep(ctx, line{c.Rank(), 1}, 5)
		assert.Equal(t, []int{3, 4}, steps)
		assert.EqualValues(t, 5, trainer.GlobalStep())
		got[c.Rank()] = weights(trainer.Store())
		return err
	}))
	assert.Equal(t, got[0], got[1])
}

func TestWhatElseTheUpdateReadsComesFromRank0(t *testing.T) {
	var got [2]map[string][]float32
	require.NoError(t, onTwoRanks(t, func(ctx context.Context, c *comm.Comm) error {
		trainer := trainerOnCPU(t, c, fitting(func(scope *model.Scope, x *graph.Node) *graph.Node {
			noisy := scope.VariableWithValue("noisy", float32(0))
			train.AddPerStepUpdateGraphFn(scope, x.Graph(), func(scope *model.Scope, g *graph.Graph) {
				noisy.SetNodeValue(graph.Add(noisy.NodeValue(g), scope.RandomNormal(g, noisy.Shape())))
			})
			return graph.Add(mlp(scope, x), noisy.NodeValue(x))
		}))
		loop := trainer.NewLoop()
		loop.OnStep("a rate of the rank's own", 0, func(*train.Loop, []*tensors.Tensor) error {
			rate := optimizer.LearningRateVar(trainer.Store().RootScope(), dtypes.Float32, 0)
			return rate.SetValue(tensors.FromScalar(0.01 * float32(1+c.Rank())))
		})
		_, err := loop.RunSteps(ctx, line{c.Rank(), 1}, 4)
		got[c.Rank()] = weights(trainer.Store())
		return err
	}))
	assert.Equal(t, got[0], got[1])
}

func TestALoopThatFailsOnOneRankEndsTheOthers(t *testing.T) {
	assert.NoError(t, onTwoRanks(t, func(ctx context.Context, c *comm.Comm) error {
		trainer := trainerOnCPU(t, c, fitting(mlp))
		loop := trainer.NewLoop()
		if c.Rank() == 0 {
			loop.OnStep("failure", 0, func(*train.Loop, []*tensors.Tensor) error { return errors.New("the disk is full") })
		}
		_, err := loop.RunSteps(ctx, line{c.Rank(), 1}, 4)
		assert.Error(t, err)
		assert.Nil(t, trainer.ctx)
		return nil
	}))
}

func TestRanksWithDifferentModelsAreTold(t *testing.T) {
	err := onTwoRanks(t, func(ctx context.Context, c *comm.Comm) error {
		r := fitting(func(scope *model.Scope, x *graph.Node) *graph.Node {
			return graph.Add(x, graph.ReduceAllSum(scope.VariableWithShape("w", shapes.Make(dtypes.Float32, 2+c.Rank())).NodeValue(x)))
		})
		_, err := trainerOnCPU(t, c, r).TrainStep(ctx, line{0, 1}.batch(0))
		return err
	})
	assert.ErrorContains(t, err, "the ranks' models differ: rank 0 has /w (Float32)[2] (trainable: true) where rank 1 has /w (Float32)[3]")
}

type withoutGradients struct{ optimizer.Interface }

func TestWhatWouldTrainWronglyIsAnError(t *testing.T) {
	batch := func(rows int) train.Batch { return line{0, rows}.batch(0) }
	for want, misuse := range map[string]func(context.Context, *comm.Comm) error{
		"would update no variable": func(_ context.Context, c *comm.Comm) error {
			_, err := train.NewLoop(trainerOnCPU(t, c, fitting(mlp)).Trainer).RunSteps(line{0, 1}, 1)
			return err
		},
		"the gradients have not arrived": func(ctx context.Context, c *comm.Comm) error {
			trainer := trainerOnCPU(t, c, fitting(mlp))
			trainer.OnExecCreation(func(exec *model.Exec, _ train.GraphType) { exec.SetNodeLogger(nil) })
			_, err := trainer.TrainStep(ctx, batch(1))
			return err
		},
		"and the first did not: make a new Trainer": func(ctx context.Context, c *comm.Comm) error {
			trainer := trainerOnCPU(t, c, fitting(func(scope *model.Scope, x *graph.Node) *graph.Node {
				return mlp(scope.In("rows%d", x.Shape().Dim(0)), x)
			}))
			_, err := trainer.TrainStep(ctx, batch(1))
			if err == nil {
				_, err = trainer.TrainStep(ctx, batch(2))
			}
			return err
		},
		"updates other variables than the first": func(ctx context.Context, c *comm.Comm) error {
			trainer := trainerOnCPU(t, c, fitting(func(scope *model.Scope, x *graph.Node) *graph.Node {
				if x.Shape().Dim(0) == 2 {
					train.AddPerStepUpdateGraphFn(scope, x.Graph(), func(*model.Scope, *graph.Graph) {})
				}
				return mlp(scope, x)
			}))
			_, err := trainer.TrainStep(ctx, batch(1))
			if err == nil {
				_, err = trainer.TrainStep(ctx, batch(2))
			}
			return err
		},
		"has no method UpdateGraphWithGradients": func(ctx context.Context, c *comm.Comm) error {
			r := fitting(mlp)
			r.optimizer = func() optimizer.Interface { return withoutGradients{adam()} }
			_, err := trainerOnCPU(t, c, r).TrainStep(ctx, batch(1))
			return err
		},
		"is not in GPU memory": func(ctx context.Context, c *comm.Comm) error {
			_, err := NewTrainer(c, onCPU(t), seeded(1), mlp, loss.MeanSquaredError, adam(), nil, nil).TrainStep(ctx, batch(1))
			return err
		},
	} {
		assert.ErrorContains(t, onTwoRanks(t, misuse), want)
	}
}

func TestBypassingTheTrainerLaterPanics(t *testing.T) {
	assert.NoError(t, onTwoRanks(t, func(ctx context.Context, c *comm.Comm) error {
		trainer := trainerOnCPU(t, c, fitting(mlp))
		_, err := trainer.TrainStep(ctx, line{0, 1}.batch(0))
		assert.PanicsWithValue(t, errBypassed, func() { _, _ = trainer.Trainer.TrainStep(line{0, 1}.batch(0)) })
		return err
	}))
}

func TestLargeGradientsFillSeveralBuckets(t *testing.T) {
	store := model.NewStore()
	var variables []*model.Variable
	for _, name := range []string{"/c", "/b", "/a"} {
		variables = append(variables, store.VariableWithShape(name, shapes.Make(dtypes.Float32, bucketBytes/8), nil))
	}
	l := newLayout(variables, nil)
	assert.Equal(t, []*bucket{{comm.AllReduce, dtypes.Float32, []int{2, 1}, bucketBytes / 4}, {comm.AllReduce, dtypes.Float32, []int{0}, bucketBytes / 8}}, l.buckets)
}
