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
		mix = append(mix, share{samples, found[1] == "beam", fraction})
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

func (m Mix) draw(random *rand.Rand) (samples int, beam bool) {
	if len(m) == 0 {
		return 0, false
	}
	for { // again only if the shares sum to a shade under 1
		x := random.Float64()
		for _, s := range m {
			if x -= s.fraction; x < 0 {
				return s.samples, s.beam
			}
		}
	}
}
