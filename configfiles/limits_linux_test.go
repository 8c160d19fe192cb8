//go:build !race

package configfiles

import (
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/bucketwarm/bucketwarm/internal/files/yamlfile"
)

// TestLimitsUnderAMemoryCap gives the readers small files that stand for huge ones, in a process
// that cannot have more than 512 MiB. The race detector needs more than that by itself.
func TestLimitsUnderAMemoryCap(t *testing.T) {
	if childPath == "" {
		if output, err := inChild(t, "capped").CombinedOutput(); err != nil {
			t.Fatalf("%v: %s", err, output)
		}
		return
	}
	must(t, syscall.Setrlimit(syscall.RLIMIT_DATA, &syscall.Rlimit{Cur: 512 << 20, Max: 512 << 20}))

	aliases := "buckets:\n  decode:\n  - &a0 [1, 1]\n"
	for i := range 40 {
		aliases += fmt.Sprintf("  - &a%d [*a%d, *a%[2]d]\n", i+1, i)
	}
	var ranges string
	for _, name := range []string{"prompt_bs", "prompt_seq", "decode_bs", "decode_block"} {
		ranges += "\n  " + name + "_bucket_cfg: {min: 1, step: 1, max: 60000}"
	}
	var member bytes.Buffer
	packer := gzip.NewWriter(&member)
	_, err := packer.Write(bytes.Repeat([]byte("#"), 1<<20))
	must(t, errors.Join(err, packer.Close()))
	gigabyte := strings.Repeat(member.String(), 1024)

	for _, c := range [][3]string{
		{"a.yaml", aliases, "a.yaml:3: decode must be a single value"},
		{"a.yaml", "buckets: " + strings.Repeat("[", 1<<20), "exceeded max depth"},
		{"a.yaml", "buckets: [" + strings.Repeat("1,", yamlfile.MaxBytes/2-6) + "]", "must have the form key: value"},
		{"a.yaml", "bucket_cfg:" + ranges, "the ranges expand to 3600000000 buckets"},
		{"a.yaml", "own_list: {decode: [&a '(1, 1," + strings.Repeat(" ", 1<<20) + "1)', *a, *a]}", "longer than"},
		{"a.yaml", "own_list:\n  decode:\n  - (range(1, 9999), 1, range(1, 9999))", "limit of 1048576 buckets"},
		{"a.yaml", gigabyte, "larger than the limit of 2 MiB"},
		{"a.txt", gigabyte, "larger than the limit of 32 MiB"},
		{"a.csv", gigabyte, "larger than the limit of 32 MiB"},
		{"a.csv", strings.Repeat(member.String(), 2), "longer than the limit of 1 MiB"},
		{"a.txt", "(1, 2, range(0, 999999999999))", "the engine's limit of 10000 values"},
		{"a.txt", "(range(1, 9999), range(1, 9999), range(1, 9999))", "more than the limit of 1048576 buckets"},
		{"a.txt", strings.Repeat("(1, 2, range(0, 9999))\n", 1000), "a.txt:105: more than the limit of 1048576 buckets"},
		{"a.txt", strings.Repeat("([], 2, range(0, 9999))\n", 1<<20), "more than the limit of 1048576 buckets"},
	} {
		_, err := ReadFile(saved(t, c[0], c[1]))
		wantError(t, err, c[2])
	}
	huge := saved(t, "a.usage.csv", "")
	must(t, os.Truncate(huge, 1<<32))
	_, err = ReadUsage(huge)
	wantError(t, err, "larger than the limit of 128 MiB")
}
