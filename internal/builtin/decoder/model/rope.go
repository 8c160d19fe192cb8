package model

import (
	"cmp"
	"errors"
	"fmt"
	"math"
)

// rope holds the settings of the rotary position embeddings.
type rope struct {
	Type       string  `json:"rope_type"`
	LegacyType string  `json:"type"`
	Theta      float64 `json:"rope_theta"`
	Factor     float64 `json:"factor"`

	LowFactor         float64 `json:"low_freq_factor"`
	HighFactor        float64 `json:"high_freq_factor"`
	OriginalPositions float64 `json:"original_max_position_embeddings"`
}

func (r rope) kind() string { return cmp.Or(r.Type, r.LegacyType, "default") }

func (r rope) validate() error {
	kind := r.kind()
	switch {
	case kind != "default" && kind != "linear" && kind != "llama3":
		return fmt.Errorf("rope type %q is not supported; default, linear and llama3 are", kind)
	case r.Theta < 1:
		return fmt.Errorf("rope_theta %g is less than 1", r.Theta)
	case kind != "default" && r.Factor < 1:
		return fmt.Errorf("rope factor is %g or missing, want 1 or more", r.Factor)
	case kind == "llama3" && (r.HighFactor <= r.LowFactor || r.LowFactor <= 0 || r.OriginalPositions <= 0):
		return errors.New(
			"llama3 rope needs original_max_position_embeddings, and 0 < low_freq_factor < high_freq_factor")
	}
	return nil
}

// frequency is the radians that a pair turns from one position to the next.
func (r rope) frequency(pair, pairs int) float64 {
	plain := math.Pow(r.Theta, -float64(pair)/float64(pairs))
	switch r.kind() {
	case "linear":
		return plain / r.Factor
	case "llama3":
		// Pairs that turn often in the original context keep their speed, and slow ones are scaled.
		turns := r.OriginalPositions * plain / (2 * math.Pi)
		kept := min(max((turns-r.LowFactor)/(r.HighFactor-r.LowFactor), 0), 1)
		return plain * (kept + (1-kept)/r.Factor)
	}
	return plain
}

// table has a row for each position: the cosine of each pair's angle, then the sine of each.
func (r rope) table(positions, headWidth int) []float32 {
	pairs := headWidth / 2
	table := make([]float32, positions*headWidth)
	for pair := range pairs {
		frequency := float32(r.frequency(pair, pairs))
		for position := range positions {
			// The angle is rounded to float32, as it is in training.
			sin, cos := math.Sincos(float64(float32(position) * frequency))
			row := table[position*headWidth:]
			row[pair] = float32(cos)
			row[pairs+pair] = float32(sin)
		}
	}
	return table
}
