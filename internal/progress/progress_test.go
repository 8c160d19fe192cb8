package progress

import (
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func TestBarRedrawsOneLineAndClearsIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var out strings.Builder
		bar := New(&out, "warmup")
		bar.Update(1, 4, "first")
		bar.Update(2, 4, "too soon")
		time.Sleep(interval)
		bar.Update(3, 4, "third")
		bar.Update(4, 4, "last")

		got := out.String()
		for _, want := range []string{"warmup [======                  ] 1/4 first", "3/4 third"} {
			if !strings.Contains(got, want) {
				t.Errorf("%q lacks %q", got, want)
			}
		}
		if strings.Contains(got, "too soon") || strings.Contains(got, "\n") || !strings.HasSuffix(got, eraseLine) {
			t.Errorf("drew %q", got)
		}
	})
}
