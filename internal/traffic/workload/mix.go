package workload

import (
	"fmt"
	"math"
	"math/rand/v2"
	"regexp"
	"strconv"
	"strings"

	"github.com/bucketwarm/bucketwarm/internal/files/table"
)

// Mix is the shares of requests by how they decode. An empty Mix has one sample each. It is a
// flag value, written like "n1=0.6,n4=0.3,beam2=0.1".
type Mix []share

type share struct {
	samples  int
	beam     bool
	fraction float64
}

var sharePattern = regexp.MustCompile(`^(n|beam)([1-9][0-9]?)\s*=\s*(\S+)$`)

// Set parses text, whose shares must sum to 1.
func (m *Mix) Set(text string) error {
	var mix Mix
	var sum float64
	for part := range strings.SplitSeq(strings.ToLower(text), ",") {
		found := sharePattern.FindStringSubmatch(strings.TrimSpace(part))
		if found == nil {
			return fmt.Errorf("%q is not a share like n2=0.5 or beam4=0.5", part)
		}
		fraction, err := table.ParseFloat(found[3])
		if err != nil {
			return fmt.Errorf("the share %w", err)
		}
		samples, _ := strconv.Atoi(found[2]) // the pattern has checked it
		mix = append(mix, share{samples: samples, beam: found[1] == "beam", fraction: fraction})
		sum += fraction
	}
	if math.Abs(sum-1) > 1e-6 {
		return fmt.Errorf("the shares sum to %.6g: want 1", sum)
	}
	*m = mix
	return nil
}

func (m Mix) String() string {
	parts := make([]string, len(m))
	for i, s := range m {
		kind := "n"
		if s.beam {
			kind = "beam"
		}
		parts[i] = fmt.Sprintf("%s%d=%v", kind, s.samples, s.fraction)
	}
	return strings.Join(parts, ",")
}

// Type names the value in help.
func (Mix) Type() string { return "SHARES" }

// draw picks how one request decodes.
func (m Mix) draw(random *rand.Rand) (samples int, beam bool) {
	if len(m) == 0 {
		return 0, false
	}
	// The shares may sum to a little under 1. A draw that lands past them all is made again.
	for {
		point := random.Float64()
		for _, s := range m {
			point -= s.fraction
			if point < 0 {
				return s.samples, s.beam
			}
		}
	}
}
