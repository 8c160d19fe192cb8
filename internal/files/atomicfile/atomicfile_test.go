package atomicfile

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantOnly(t *testing.T, path, content string) {
	t.Helper()
	got, err := os.ReadFile(path)
	must(t, err)
	entries, err := os.ReadDir(filepath.Dir(path))
	must(t, err)
	if string(got) != content || len(entries) != 1 {
		t.Errorf("%s holds %q among %v; want %q and no other file", path, got, entries, content)
	}
}

func TestWriteKeepsModeAndLinks(t *testing.T) {
	links, files := t.TempDir(), t.TempDir()
	link, target := filepath.Join(links, "link"), filepath.Join(files, "file")
	relative, err := filepath.Rel(links, target)
	must(t, errors.Join(err, os.Symlink(relative, link)))

	must(t, Write(link, []byte("new"))) // the target does not exist yet
	must(t, os.Chmod(target, 0o640))
	must(t, Write(link, []byte("newer")))
	wantOnly(t, target, "newer")
	if info, err := os.Stat(target); err != nil || info.Mode() != 0o640 {
		t.Errorf("the mode changed: %v, %v", info, err)
	}
	if _, err := os.Readlink(link); err != nil {
		t.Errorf("the link was replaced: %v", err)
	}
}

func TestFailedWriteLeavesTheOldFile(t *testing.T) {
	path := filepath.Join(t.TempDir(), "file")
	must(t, Write(path, []byte("old")))
	err := WriteFunc(path, func(w io.Writer) error {
		_, err := w.Write(make([]byte, 1<<20))
		return errors.Join(err, syscall.ENOSPC)
	})
	want := path + ": no space left on device; free some space"
	if !errors.Is(err, syscall.ENOSPC) || !strings.Contains(err.Error(), want) {
		t.Errorf("got %v", err)
	}
	wantOnly(t, path, "old")
}

func TestWriteToAPipe(t *testing.T) {
	path := filepath.Join(t.TempDir(), "pipe")
	must(t, syscall.Mkfifo(path, 0o600))
	var writer errgroup.Group
	writer.Go(func() error { return Write(path, []byte("through")) })
	wantOnly(t, path, "through")
	must(t, writer.Wait())
}

func TestCheckWritable(t *testing.T) {
	dir := t.TempDir()
	path := filepath.Join(dir, "file")
	must(t, errors.Join(Write(path, []byte("old")), CheckWritable(path), CheckWritable(path+"2")))
	wantOnly(t, path, "old")
	for bad, want := range map[string]string{
		dir:                          "not a regular file",
		filepath.Join(dir, "a", "b"): "create its folder first",
		filepath.Join(path, "b"):     "not a directory",
	} {
		if err := CheckWritable(bad); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %s", bad, err, want)
		}
	}
}

func TestLockedExcludesOthersUntilItReturns(t *testing.T) {
	path := filepath.Join(t.TempDir(), "file")
	must(t, Locked(t.Context(), path, func() error {
		ctx, cancel := context.WithTimeout(t.Context(), 30*time.Millisecond)
		defer cancel()
		if err := Locked(ctx, path, func() error { return nil }); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("a second lock gave %v", err)
		}
		return nil
	}))
	if err := Locked(t.Context(), path, func() error { return io.EOF }); !errors.Is(err, io.EOF) {
		t.Errorf("the next lock gave %v, want the update's error", err)
	}
}

func TestADescriptorIsAppendedToAndNotReplaced(t *testing.T) {
	file, err := os.Create(filepath.Join(t.TempDir(), "log"))
	if err != nil {
		t.Fatal(err)
	}
	_, err = file.WriteString("old ")
	if err := errors.Join(err, Write(fmt.Sprint("/dev/fd/", file.Fd()), []byte("new")), file.Close()); err != nil {
		t.Fatal(err)
	}
	if got, err := os.ReadFile(file.Name()); string(got) != "old new" {
		t.Errorf("got %q, %v", got, err)
	}
}

func TestSamePath(t *testing.T) {
	dir := t.TempDir()
	t.Chdir(dir)
	must(t, errors.Join(Write("old", nil), os.Link("old", "hard"), os.Symlink("new", "link"), os.Symlink(dir, "here")))
	for pair, want := range map[[2]string]bool{
		{"old", "hard"}:                    true,
		{"new", "link"}:                    true,
		{"new", "here/new"}:                true,
		{"new", filepath.Join(dir, "new")}: true,
		{"no/new", "./no/new"}:             true,
		{"new", "newer"}:                   false,
		{"new", "../new"}:                  false,
		{"", ""}:                           false,
	} {
		if got := SamePath(pair[0], pair[1]); got != want {
			t.Errorf("%q: got %v", pair, got)
		}
	}
}
