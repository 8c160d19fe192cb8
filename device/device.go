// Package device is the boundary between bucketwarm and whatever compiles and runs graphs.
//
// A [Backend] compiles a bucket into a [Graph], and a Graph runs forward passes that fit its bucket.
// The quickest way to a backend is [CompileFunc], which needs one function. The packages below this
// one read the memory of NVIDIA GPUs and Gaudi cards, for a backend to report.
//
// In and Out are the backend's own types for one forward pass. The zero In is a pass of nothing
// but padding: warmup runs it through each graph, and it must leave no trace.
package device

import (
	"context"
	"errors"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// ErrOutOfMemory is wrapped by the error of a compile or run that did not fit on the device.
var ErrOutOfMemory = errors.New("out of device memory")

// Backend compiles graphs for one device. It is safe for concurrent use.
type Backend[In, Out any] interface {
	// Compile makes the graph of a bucket. It may be called while other graphs run. Work that it
	// leaves to the graph's first run holds up the passes of a cache that is already serving.
	Compile(ctx context.Context, bucket bucketing.Shape) (Graph[In, Out], error)
	// Memory is the device's memory now, or the zero Memory if the backend cannot tell.
	Memory() Memory
	Info() Info
}

// Eager is a [Backend] that can also run a pass without a graph. Some engines do that with every
// pass that has no bucket. Under their rules, any other backend compiles such a pass, runs it and
// frees it, every time.
type Eager[In, Out any] interface {
	RunEager(ctx context.Context, shape bucketing.Shape, in In) (Out, error)
}

// Graph is a compiled bucket. Warmup never runs a graph at the same time as any other run, even
// behind the traffic. Otherwise, runs are as concurrent as the program's own calls.
type Graph[In, Out any] interface {
	// Run pads a pass up to the graph's bucket and runs it. Its time is recorded, so it should return
	// when the work has ended. If it cannot, the program times whole steps with warmup.Step.
	Run(ctx context.Context, in In) (Out, error)
	// Bytes is the device memory that the graph keeps, or 0 if the backend cannot tell.
	Bytes() int64
	// Free releases the graph, which is not run again.
	Free() error
}

// Info describes a backend.
type Info struct {
	Name string
	// Concurrency is how many compiles are worth running at once. Zero means one.
	Concurrency int
	// Interprets is true if compiling costs next to nothing, so fewer graphs save no time.
	Interprets bool
}

// Memory is the memory of one device.
type Memory struct {
	TotalBytes int64 `json:"total_bytes"`
	FreeBytes  int64 `json:"free_bytes"`
}

// CompileFunc is the smallest [Backend]: a function that compiles a bucket and returns the
// function that runs it.
type CompileFunc[In, Out any] func(ctx context.Context, bucket bucketing.Shape) (RunFunc[In, Out], error)

// Compile calls f.
func (f CompileFunc[In, Out]) Compile(ctx context.Context, bucket bucketing.Shape) (Graph[In, Out], error) {
	run, err := f(ctx, bucket)
	if err != nil {
		return nil, err
	}
	return run, nil
}

// Memory is unknown.
func (CompileFunc[In, Out]) Memory() Memory { return Memory{} }

// Info asks for one compile at a time.
func (CompileFunc[In, Out]) Info() Info { return Info{Name: "custom"} }

// RunFunc is a [Graph] that reports no memory and has nothing to free.
type RunFunc[In, Out any] func(ctx context.Context, in In) (Out, error)

// Run calls f.
func (f RunFunc[In, Out]) Run(ctx context.Context, in In) (Out, error) { return f(ctx, in) }

// Bytes is unknown.
func (RunFunc[In, Out]) Bytes() int64 { return 0 }

// Free does nothing.
func (RunFunc[In, Out]) Free() error { return nil }
