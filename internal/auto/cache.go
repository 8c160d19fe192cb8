package auto

import (
	"crypto/sha256"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"time"
)

// MaxCacheBytes is the size that an engine is told to keep one compile cache within.
const MaxCacheBytes = 8 << 30

// The compile caches of a folder are kept within these bounds, by removing those unused for longest.
const (
	keptCaches    = 16
	allCacheBytes = 4 * MaxCacheBytes
	// A cache that was handed out within this time is spared, since a replica may be warming from it.
	warmupWindow = 6 * time.Hour
)

var cacheName = regexp.MustCompile(`^[0-9a-f]{16}$`)

// CacheDir returns a writable folder in dir for an engine's compile cache. identity must hold all that
// a compiled graph depends on, such as the model, the software and the device: another identity gets
// another folder, so a stale graph is never found. Only a digest of it is stored.
func CacheDir(dir, identity string) (string, error) {
	parent, err := filepath.Abs(filepath.Join(dir, "compiled"))
	if err != nil {
		return "", err
	}
	folder := filepath.Join(parent, fmt.Sprintf("%.8x", sha256.Sum256([]byte(identity))))
	if err := os.MkdirAll(folder, 0o777); err != nil {
		return "", err
	}
	// Making a file proves that the folder can be written, and marks it as just used.
	probe, err := os.CreateTemp(folder, ".used-")
	if err != nil {
		return "", err
	}
	_ = probe.Close() // it is empty
	if err := os.Remove(probe.Name()); err != nil {
		return "", err
	}
	evictCaches(parent)
	return folder, nil
}

// evictCaches removes the caches in parent that are past the bounds. What cannot be removed is tried
// again at the next start.
func evictCaches(parent string) {
	folders, _ := os.ReadDir(parent)
	var caches []entry
	for _, folder := range folders {
		info, err := folder.Info()
		if err == nil && folder.IsDir() && cacheName.MatchString(folder.Name()) {
			caches = append(caches, entry{path: filepath.Join(parent, folder.Name()), modified: info.ModTime()})
		}
	}
	idle := func(cache entry) bool { return time.Since(cache.modified) > warmupWindow }
	if !slices.ContainsFunc(caches, idle) {
		return // which spares the usual start a walk through every cached graph
	}

	sortNewestFirst(caches)
	var bytes int64
	for i, cache := range caches {
		bytes += folderBytes(cache.path)
		if idle(cache) && (i >= keptCaches || bytes > allCacheBytes) {
			_ = os.RemoveAll(cache.path)
		}
	}
}

// folderBytes adds up the sizes of the files in a folder, less any that vanish meanwhile.
func folderBytes(folder string) int64 {
	var bytes int64
	_ = filepath.WalkDir(folder, func(_ string, file fs.DirEntry, err error) error {
		if err != nil {
			return fs.SkipDir
		}
		if info, err := file.Info(); err == nil {
			bytes += info.Size()
		}
		return nil
	})
	return bytes
}
