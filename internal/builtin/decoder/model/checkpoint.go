package model

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"

	"github.com/nlpodyssey/safetensors"
	"github.com/x448/float16"
)

// checkpointFiles names the safetensors files in dir. It returns none only if the folder has no
// weights in any format, so that seeded weights never stand in for real ones.
func checkpointFiles(dir string) ([]string, error) {
	if dir == "" {
		return nil, nil
	}
	entries, err := os.ReadDir(dir)
	if err != nil {
		return nil, err
	}
	var stray string
	for _, entry := range entries {
		switch name := entry.Name(); filepath.Ext(name) {
		case ".safetensors", ".bin", ".pt", ".pth", ".gguf", ".h5", ".msgpack", ".onnx":
			if name == "model.safetensors" {
				return []string{name}, nil
			}
			stray = name
		}
	}
	path := filepath.Join(dir, "model.safetensors.index.json")
	text, err := os.ReadFile(path)
	switch {
	case errors.Is(err, fs.ErrNotExist) && stray == "":
		return nil, nil
	case errors.Is(err, fs.ErrNotExist):
		return nil, fmt.Errorf("%s has %s but neither model.safetensors nor %s; save the model with save_pretrained", dir, stray, filepath.Base(path))
	case err != nil:
		return nil, err
	}
	var index struct {
		Files map[string]string `json:"weight_map"`
	}
	if err := decodeJSON(path, text, &index); err != nil {
		return nil, err
	}
	files := slices.Compact(slices.Sorted(maps.Values(index.Files)))
	if len(files) == 0 || slices.ContainsFunc(files, func(name string) bool { return !filepath.IsLocal(name) }) {
		return nil, fmt.Errorf("%s: weight_map must name files in its own folder", path)
	}
	return files, nil
}

func readCheckpoint(dir string, files []string, weights []*Weight) error {
	for _, name := range files {
		path := filepath.Join(dir, name)
		data, err := os.ReadFile(path)
		if err != nil {
			return err
		}
		if err := readTensors(data, weights); err != nil {
			return fmt.Errorf("%s: %w", path, err)
		}
	}
	for _, w := range weights {
		if w.Values == nil {
			return fmt.Errorf("%s: the checkpoint lacks %s, which config.json calls for", dir, w.name)
		}
	}
	return nil
}

// readTensors fills in the weights that one safetensors file holds.
func readTensors(data []byte, weights []*Weight) error {
	file, err := safetensors.Deserialize(data)
	if err != nil {
		return fmt.Errorf("not a whole safetensors file; download it again: %w", err)
	}
	for _, w := range weights {
		tensor, ok := file.Tensor(w.name)
		if !ok {
			continue
		}
		shape, want := tensor.Shape(), []uint64{uint64(w.Rows), uint64(w.Cols)}
		if w.Rows == 1 && len(shape) == 1 {
			want = want[1:]
		}
		if !slices.Equal(shape, want) {
			return fmt.Errorf("%s has shape %v, but config.json makes it %v", w.name, shape, want)
		}
		if w.Values, err = floats(tensor); err != nil {
			return fmt.Errorf("%s: %w", w.name, err)
		}
	}
	return nil
}

func floats(tensor safetensors.TensorView) ([]float32, error) {
	data, dtype := tensor.Data(), tensor.DType()
	values := make([]float32, uint64(len(data))/dtype.Size())
	for i := range values {
		switch dtype {
		case safetensors.F32:
			values[i] = math.Float32frombits(binary.LittleEndian.Uint32(data[4*i:]))
		case safetensors.BF16:
			values[i] = math.Float32frombits(uint32(binary.LittleEndian.Uint16(data[2*i:])) << 16)
		case safetensors.F16:
			values[i] = float16.Frombits(binary.LittleEndian.Uint16(data[2*i:])).Float32()
		default:
			return nil, fmt.Errorf("type %v is not supported; F32, F16 and BF16 are", dtype)
		}
	}
	return values, nil
}

// seed gives weights the same values on every run, at a scale that keeps activations near one.
func seed(weights []*Weight) {
	random := rand.New(rand.NewPCG(1, 2))
	for _, w := range weights {
		mean, spread := 0.0, 1/math.Sqrt(float64(w.Cols))
		if w.Rows == 1 {
			mean = 1
		}
		w.Values = make([]float32, w.Rows*w.Cols)
		for i := range w.Values {
			w.Values[i] = float32(mean + spread*random.NormFloat64())
		}
	}
}
