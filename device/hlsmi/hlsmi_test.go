package hlsmi

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/bucketwarm/bucketwarm/device"
)

const sample = "0, 5, HL-225, card-a, 98304, 768\n" +
	"1, N/A, HL-205, card-b, 32768 MiB, 512 MiB\r\n\n" +
	"2, 0, HL-325, N/A, N/A, N/A\n"

// install puts a script in place of hl-smi, and nothing else in PATH.
func install(t *testing.T, script string) {
	dir := t.TempDir()
	t.Setenv("PATH", dir)
	if err := os.WriteFile(filepath.Join(dir, "hl-smi"), []byte("#!/bin/sh\n"+script), 0o700); err != nil {
		t.Fatal(err)
	}
}

func TestList(t *testing.T) {
	const arguments = "-Q index,module_id,name,uuid,memory.total,memory.used -f csv,noheader,nounits"
	install(t, `[ "$*" = "`+arguments+`" ] && printf '`+sample+`'`)
	want := []Card{
		{0, 5, "HL-225", "card-a", device.Memory{TotalBytes: 98304 << 20, FreeBytes: 97536 << 20}},
		{1, -1, "HL-205", "card-b", device.Memory{TotalBytes: 32768 << 20, FreeBytes: 32256 << 20}},
		{2, 0, "HL-325", "N/A", device.Memory{}},
	}
	if cards, err := List(t.Context()); err != nil || !slices.Equal(cards, want) {
		t.Errorf("got %+v, %v", cards, err)
	}
}

func TestListFailures(t *testing.T) {
	for script, want := range map[string]string{
		"echo 'habanalabs driver is not loaded'; exit 1": "no Gaudi driver",
		"echo 'bad field' >&2; exit 3":                   `exit status 3: "bad field"`,
		"echo '0, 1, HL-225'":                            "line 1: wrong number of fields",
		"echo '0, 1, HL-225, a, 96 GiB, 0'":              `line 1: memory.total is "96 GiB"`,
	} {
		install(t, script)
		if _, err := List(t.Context()); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", script, err, want)
		}
	}
	t.Setenv("PATH", t.TempDir())
	if _, err := List(t.Context()); !errors.Is(err, ErrUnavailable) {
		t.Errorf("with no hl-smi: %v", err)
	}
}

func TestListGivesUpOnAHang(t *testing.T) {
	install(t, "exec /bin/sleep 600")
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	if _, err := List(ctx); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("got %v", err)
	}
}

func FuzzParse(f *testing.F) {
	f.Add([]byte(sample))
	f.Fuzz(func(t *testing.T, output []byte) {
		cards, _ := parse(output)
		for _, card := range cards {
			if card.FreeBytes < 0 || card.FreeBytes > card.TotalBytes {
				t.Errorf("impossible memory: %+v", card)
			}
		}
	})
}
