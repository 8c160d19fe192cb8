package model

import (
	"encoding/binary"
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"

	"github.com/nlpodyssey/safetensors"
	"github.com/x448/float16"
)

// The files that Transformers saves weights in: either the one, or shards that the index lists.
const (
	singleFile = "model.safetensors"
	indexFile  = "model.safetensors.index.json"
)

// weightExtensions are those of weights in any format.
var weightExtensions = []string{".safetensors", ".bin", ".pt", ".pth", ".gguf", ".h5", ".msgpack", ".onnx"}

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
	var names []string
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	if slices.Contains(names, singleFile) {
		return []string{singleFile}, nil
	}
	if slices.Contains(names, indexFile) {
		return readIndex(filepath.Join(dir, indexFile))
	}
	for _, name := range names {
		if slices.Contains(weightExtensions, filepath.Ext(name)) {
			return nil, fmt.Errorf("%s has %s but neither %s nor %s; save the model with save_pretrained",
				dir, name, singleFile, indexFile)
		}
	}
	return nil, nil
}

// readIndex returns the names of the shards that an index lists.
func readIndex(path string) ([]string, error) {
	text, err := os.ReadFile(path)
	if err != nil {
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

// readCheckpoint gives every weight its values from the files in dir.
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
		shape := tensor.Shape()
		want := []uint64{uint64(w.Rows), uint64(w.Cols)}
		if w.Rows == 1 && len(shape) == 1 { // a vector is stored with one axis
			want = want[1:]
		}
		if !slices.Equal(shape, want) {
			return fmt.Errorf("%s has shape %v, but config.json makes it %v", w.name, shape, want)
		}
		w.Values, err = toFloat32(tensor)
		if err != nil {
			return fmt.Errorf("%s: %w", w.name, err)
		}
	}
	return nil
}

func toFloat32(tensor safetensors.TensorView) ([]float32, error) {
	data := tensor.Data()
	dtype := tensor.DType()
	values := make([]float32, uint64(len(data))/dtype.Size())
	for i := range values {
		switch dtype {
		case safetensors.F32:
			values[i] = math.Float32frombits(binary.LittleEndian.Uint32(data[4*i:]))
		case safetensors.BF16: // the upper half of a float32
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
		spread := 1 / math.Sqrt(float64(w.Cols))
		mean := 0.0
		if w.Rows == 1 { // the gain of a norm
			mean = 1
		}
		w.Values = make([]float32, w.Rows*w.Cols)
		for i := range w.Values {
			w.Values[i] = float32(mean + spread*random.NormFloat64())
		}
	}
}
