// Package auto keeps the folder of BUCKETWARM_AUTO, and chooses the buckets for each start from it.
// Package calibrate calls it, so a program only has to set that variable.
//
// The folder holds a [History] for each engine, model and device, and the engines' compile caches:
//
//	ENGINE/MODEL/DEVICE/traffic/TIME-ID.usage.csv   what one run recorded in one day
//	ENGINE/MODEL/DEVICE/plans/TIME-ID.yaml          a plan, with the traffic behind it beside it
//	compiled/KEY/                                   one compile cache
//
// These are ordinary usage tables and bucket files. Each has a name of its own and one writer, and is
// replaced atomically. So replicas share a folder without a coordinator, even where locks do not work
// between hosts.
package auto

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/rs/zerolog"

	"github.com/bucketwarm/bucketwarm/configfiles"
)

// History is the traffic and the plans of one model on one engine and kind of device. Its limits and
// its engine version may change from start to start.
type History struct {
	origin  configfiles.Origin
	traffic shelf
	plans   shelf
	log     zerolog.Logger
}

// How many files a history keeps.
const (
	keptTables = 64
	keptPlans  = 10
)

// Open returns the history in dir for the engine that origin describes. It touches no file.
func Open(dir string, origin configfiles.Origin, log zerolog.Logger) History {
	return openAt(filepath.Join(modelFolder(dir, origin), folderName(origin.Device)), origin, log)
}

func openAt(folder string, origin configfiles.Origin, log zerolog.Logger) History {
	return History{
		origin:  origin,
		traffic: shelf{folder: filepath.Join(folder, "traffic"), suffix: ".usage.csv", capacity: keptTables},
		plans:   shelf{folder: filepath.Join(folder, "plans"), suffix: ".yaml", capacity: keptPlans},
		log:     log,
	}
}

// Folder is where the history is kept.
func (h History) Folder() string { return filepath.Dir(h.traffic.folder) }

// NewTable returns the path of a usage table that nobody else will write to, and makes room for it.
// The path is of use even with an error, since the folder may become writable later.
func (h History) NewTable() (string, error) { return h.traffic.reserve() }

// Recall returns what the engine reported of itself when it last recorded in dir: its limits, its own
// list and its device. That is the best guess for an engine that must be given its buckets before it
// starts. Only a recording that agrees with expected counts.
func Recall(dir string, expected configfiles.Origin) (origin configfiles.Origin, found bool) {
	devices, _ := os.ReadDir(modelFolder(dir, expected)) // a folder that cannot be read recalls nothing
	var tables []entry
	for _, device := range devices {
		folder := filepath.Join(modelFolder(dir, expected), device.Name())
		tables = append(tables, openAt(folder, expected, zerolog.Nop()).traffic.list()...)
	}
	sortNewestFirst(tables)
	for _, table := range tables {
		recording, err := configfiles.ReadUsage(table.path)
		if err == nil && recording.Agree(table.path, expected, "this run") == nil {
			return recording.Origin, true
		}
	}
	return configfiles.Origin{}, false
}

func modelFolder(dir string, origin configfiles.Origin) string {
	return filepath.Join(dir, folderName(origin.Engine), folderName(origin.Model))
}

var (
	plainName      = regexp.MustCompile(`^[a-z0-9][a-z0-9._-]{0,63}$`)
	unsafeInFolder = regexp.MustCompile(`[^a-z0-9]+`)
)

// folderName makes a folder's name of any text. Different texts get different names, also on a volume
// that ignores letter case.
func folderName(text string) string {
	const readableLength = 48
	if text == "" {
		return "_unnamed"
	}
	if plainName.MatchString(text) {
		return text
	}
	readable := unsafeInFolder.ReplaceAllString(strings.ToLower(text), "-")
	readable = strings.Trim(readable[max(0, len(readable)-readableLength):], "-")
	return fmt.Sprintf("%s+%.4x", readable, sha256.Sum256([]byte(text)))
}
