package lines

import (
	"bytes"
	"regexp"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/bucketwarm/bucketwarm/internal/testkit/seeded"
)

func hideSteps(line []byte) bool { return bytes.HasPrefix(line, []byte("step")) }

func TestOnlyHiddenLinesAreLeftOutHoweverTheTextIsCut(t *testing.T) {
	whole := regexp.MustCompile(`[^\r\n]*(\r\n|\r|\n|$)`)
	seeded.Check(t, func(t *rapid.T) {
		piece := rapid.SampledFrom([]string{"step", "x", "\n", "\r", "\r\n", "\xff\x00"})
		text := strings.Join(rapid.SliceOf(piece).Draw(t, "text"), "")
		var want string
		for _, line := range whole.FindAllString(text, -1) {
			if !hideSteps([]byte(line)) {
				want += line
			}
		}
		var got strings.Builder
		filter := NewFilter(&got, hideSteps)
		for rest := []byte(text); len(rest) > 0; {
			n, err := filter.Write(rest[:rapid.IntRange(1, len(rest)).Draw(t, "cut")])
			rest = rest[n:]
			if err != nil {
				t.Fatal(err)
			}
		}
		if err := filter.Close(); err != nil || got.String() != want {
			t.Fatalf("%q gave %q, %v; want %q", text, got.String(), err, want)
		}
	})
}

func TestAReleasedLineIsPassedOnWhole(t *testing.T) {
	var got strings.Builder
	filter := NewFilter(&got, hideSteps)
	for _, step := range []struct {
		write string
		age   time.Duration
		want  string
	}{{"step 50%", time.Hour, ""}, {"", 0, "step 50%"}, {" done\nstep\n", 0, "step 50% done\n"}} {
		_, _ = filter.Write([]byte(step.write))
		if err := filter.Release(step.age); err != nil || got.String() != step.want {
			t.Fatalf("after %q: got %q, %v; want %q", step.write, got.String(), err, step.want)
		}
	}
}

func TestAnEndlessLineTakesBoundedMemory(t *testing.T) {
	var got bytes.Buffer
	filter := NewFilter(&got, hideSteps)
	text := []byte("step" + strings.Repeat("0123456", 1<<20) + "\nnext\n")
	for rest := text; len(rest) > 0; {
		n, _ := filter.Write(rest[:min(len(rest), 50_000)])
		rest = rest[n:]
		if len(filter.partial) > maxLine {
			t.Fatalf("holds %d bytes", len(filter.partial))
		}
	}
	if !bytes.Equal(got.Bytes(), text) {
		t.Errorf("passed on %d bytes of %d", got.Len(), len(text))
	}
}
