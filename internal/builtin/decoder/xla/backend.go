//go:build cgo

package xla

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	"github.com/gomlx/go-xla/pkg/pjrt"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/device"
	"github.com/bucketwarm/bucketwarm/device/nvidia"
	"github.com/bucketwarm/bucketwarm/internal/builtin/decoder/model"
)

// Plugin is a loaded PJRT plugin. It stays loaded until the process ends.
type Plugin struct{ pjrt *pjrt.Plugin }

// LoadPlugin loads the shared library at path.
func LoadPlugin(path string) (*Plugin, error) {
	if path == "" {
		return nil, errors.New(
			"the xla device needs a PJRT plugin; give its path with --pjrt-plugin or BUCKETWARM_PJRT_PLUGIN")
	}
	path, err := filepath.Abs(path) // any other name would be searched for
	if err != nil {
		return nil, err
	}
	if _, err := os.Stat(path); err != nil {
		return nil, fmt.Errorf("load the PJRT plugin: %w", err)
	}
	// go-xla would look for the CUDA libraries where its own installer puts them, and refuse any others.
	if err := os.Setenv("GOPJRT_CUDA_CHECKS", "0"); err != nil {
		return nil, err
	}
	plugin, err := pjrt.GetPlugin(path)
	if plugin == nil {
		return nil, errors.Join(fmt.Errorf("%s is not a PJRT plugin that this machine can load", path), err)
	}
	return &Plugin{plugin}, nil
}

// isFor tells a plugin's platform by its file name. It cannot be asked until it has been started, and
// starting it needs the options of its platform.
func (p *Plugin) isFor(platform string) bool {
	return strings.Contains(strings.ToLower(filepath.Base(p.pjrt.Path())), platform)
}

// OnHost reports whether the plugin computes in the host's memory.
func (p *Plugin) OnHost() bool { return p.isFor("cpu") }

// Backend holds a model and its KV cache on a plugin's first device. Its graphs must not run
// concurrently.
type Backend struct {
	client      *pjrt.Client
	model       *model.Model
	limits      bucketing.Limits
	visibleGPUs *string

	weights []*pjrt.Buffer // as the model lists them
	caches  []*pjrt.Buffer // by layer; every step takes them and gives back their successors
}

// Open moves the weights of a loaded model to the device, and allocates an empty cache there.
func (p *Plugin) Open(m *model.Model, limits bucketing.Limits, visibleGPUs *string) (*Backend, error) {
	var options pjrt.NamedValuesMap
	if p.isFor("cuda") {
		options = pjrt.NamedValuesMap{"preallocate": false} // else NVML shows the GPU as full
	}
	client, err := p.pjrt.NewClient(options)
	if err != nil {
		return nil, fmt.Errorf("start the PJRT plugin: %w", err)
	}
	b := &Backend{client: client, model: m, limits: limits, visibleGPUs: visibleGPUs}
	if err := b.load(); err != nil {
		return nil, errors.Join(deviceError("load the model", err), b.Close())
	}
	return b, nil
}

func (b *Backend) load() error {
	for _, w := range b.model.Weights() {
		buffer, err := pjrt.ArrayToBuffer(b.client, w.Values, w.Rows, w.Cols)
		if err != nil {
			return err
		}
		b.weights = append(b.weights, buffer)
		w.Values = nil // the device has its own copy
	}
	shape := cacheShape(b.model.Config, b.limits)
	zeros := make([]float32, shape.Size())
	for range b.model.Layers {
		buffer, err := pjrt.ArrayToBuffer(b.client, zeros, shape.Dimensions...)
		if err != nil {
			return err
		}
		b.caches = append(b.caches, buffer)
	}
	return nil
}

// Compile implements [device.Backend]. XLA cannot be interrupted, so ctx has no effect.
func (b *Backend) Compile(_ context.Context, bucket bucketing.Shape) (device.Graph[*model.Step, []float32], error) {
	text, err := lower(b.model, b.limits, bucket)
	if err != nil {
		return nil, fmt.Errorf("lower %v: %w", bucket, err)
	}
	executable, err := b.client.Compile().WithStableHLO(text).Done()
	if err != nil {
		return nil, deviceError("XLA", err)
	}
	return &graph{backend: b, executable: executable}, nil
}

// Memory is NVML's account under a CUDA plugin, and otherwise unknown.
func (b *Backend) Memory() device.Memory {
	if !strings.EqualFold(b.client.Platform(), "cuda") {
		return device.Memory{}
	}
	memory, _ := nvidia.Memory(b.visibleGPUs) // zero, for unknown, if it fails
	return memory
}

// Info asks for few compiles at once: XLA already spreads most of each over its own threads.
func (*Backend) Info() device.Info {
	return device.Info{Name: Name, Concurrency: min(1+runtime.GOMAXPROCS(0)/4, 8)}
}

// Close frees the weights and the cache.
func (b *Backend) Close() error {
	err := destroy(slices.Concat(b.weights, b.caches))
	b.weights = nil
	b.caches = nil
	return errors.Join(err, b.client.Destroy())
}

type graph struct {
	backend    *Backend
	executable *pjrt.LoadedExecutable
}

func (g *graph) Run(_ context.Context, step *model.Step) (logits []float32, err error) {
	b := g.backend
	var temporary []*pjrt.Buffer
	defer func() { err = errors.Join(err, destroy(temporary)) }()
	for _, list := range newFeed(step, b.limits).fields(step.Bucket) {
		buffer, err := pjrt.ArrayToBuffer(b.client, *list, len(*list))
		if err != nil {
			return nil, deviceError("send the step", err)
		}
		temporary = append(temporary, buffer)
	}

	// The caches are donated, which lets XLA update them in place.
	arguments := slices.Concat(b.caches, b.weights, temporary)
	donated := make([]bool, len(arguments))
	for layer := range b.caches {
		donated[layer] = true
	}
	results, err := g.executable.Execute(arguments...).SetDonate(donated).Done()
	if err != nil {
		return nil, deviceError("run the step", err)
	}
	newCaches := results[:len(b.caches)]
	logitsBuffer := results[len(b.caches)]
	temporary = append(temporary, b.caches...)
	temporary = append(temporary, logitsBuffer)
	b.caches = newCaches
	logits, _, err = pjrt.BufferToArray[float32](logitsBuffer)
	return logits, err
}

// Bytes is XLA's own account of the graph: its code, and the buffers that a run works in.
func (g *graph) Bytes() int64 {
	stats := g.executable.OnDeviceMemoryUsageStats
	return stats.GeneratedCode + stats.Temporary + stats.Outputs - stats.Aliases
}

func (g *graph) Free() error { return g.executable.Destroy() }

func destroy(buffers []*pjrt.Buffer) (err error) {
	for _, buffer := range buffers {
		err = errors.Join(err, buffer.Destroy())
	}
	return err
}

// deviceError tells running out of memory apart. go-xla gives PJRT's code only in the message.
func deviceError(doing string, err error) error {
	if strings.Contains(err.Error(), fmt.Sprintf("(code=%d)", pjrt.PJRT_Error_Code_RESOURCE_EXHAUSTED)) {
		return fmt.Errorf("%s: %w: %w", doing, device.ErrOutOfMemory, err)
	}
	return fmt.Errorf("%s: %w", doing, err)
}
