package configfiles

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// Origin is what a file was made for. A zero field is unknown, and agrees with anything.
type Origin struct {
	Engine string           `json:"engine,omitzero"`
	Model  string           `json:"model,omitzero"`
	Limits bucketing.Limits `json:"limits,omitzero"`
	// EngineVersion is the release of the engine, as in [bucketing.Defaults].
	EngineVersion string `json:"engine_version,omitzero"`
	// Device names the accelerator that any times were measured on.
	Device string `json:"device,omitzero"`
	// OwnList is what the engine warms when it is left alone, as the engine reported it. It is nil
	// if the list can only be estimated.
	OwnList bucketing.Set `json:"-"`
}

// severalDevices is the Device of traffic from unlike devices. Their times cannot be added up, so
// such a recording has none.
const severalDevices = "several"

// Equal reports whether every field of the two origins is the same.
func (o Origin) Equal(other Origin) bool {
	return o.sameSettings(other) && o.Model == other.Model && o.Device == other.Device &&
		slices.Equal(o.OwnList, other.OwnList)
}

// sameSettings compares all that an own list depends on.
func (o Origin) sameSettings(other Origin) bool {
	return o.Engine == other.Engine && o.EngineVersion == other.EngineVersion && o.Limits == other.Limits
}

// Or returns o with each unknown field taken from fallback. An own list holds only for the settings
// that it was reported under, so it is not taken if o changes the engine, its version or a limit.
// Nor is the version of another engine.
func (o Origin) Or(fallback Origin) Origin {
	o.Engine = cmp.Or(o.Engine, fallback.Engine)
	o.Model = cmp.Or(o.Model, fallback.Model)
	o.Device = cmp.Or(o.Device, fallback.Device)
	o.Limits = o.Limits.Or(fallback.Limits)
	fallback.Engine = cmp.Or(fallback.Engine, o.Engine)
	if o.Engine == fallback.Engine {
		o.EngineVersion = cmp.Or(o.EngineVersion, fallback.EngineVersion)
	}
	if o.OwnList == nil && o.sameSettings(fallback) {
		o.OwnList = fallback.OwnList
	}
	return o
}

// Defaults returns base, such as [Env.Defaults], with the own list and the version that o knows.
func (o Origin) Defaults(base bucketing.Defaults) bucketing.Defaults {
	base.Version = cmp.Or(o.EngineVersion, base.Version)
	if o.OwnList != nil {
		base.OwnList = o.OwnList
	}
	return base
}

// Agree returns an error that names both sides if o, called name, and other, called otherName, are
// for different engines, models or limits. KVBlocks may differ, since it varies from start to start.
// So may the version and the device, since the traffic is the same on all of them.
func (o Origin) Agree(name string, other Origin, otherName string) error {
	o.Limits.KVBlocks = 0
	var ours, theirs []string
	for _, change := range o.changes(other) {
		ours = append(ours, change.Name+" "+change.Before)
		theirs = append(theirs, change.Name+" "+change.After)
	}
	if ours == nil {
		return nil
	}
	return fmt.Errorf("%s is for %s, but %s is for %s",
		name, strings.Join(ours, " and "), otherName, strings.Join(theirs, " and "))
}

// changes lists the engine, model and limits that both origins state and that differ.
func (o Origin) changes(after Origin) []bucketing.Change {
	var changes []bucketing.Change
	for _, c := range []bucketing.Change{
		{Name: "engine", Before: o.Engine, After: after.Engine},
		{Name: "model", Before: o.Model, After: after.Model},
	} {
		if c.Before != "" && c.After != "" && c.Before != c.After {
			changes = append(changes, c)
		}
	}
	return append(changes, bucketing.DiffLimits(o.Limits, after.Limits)...)
}

// unite is the origin of a mix of two that agree, whatever their order. It takes the larger cache
// and the own list of that cache, since a set that covers those covers the smaller too. Of two own
// lists for one cache it takes every bucket.
func (o Origin) unite(other Origin) Origin {
	if o.compareOwnList(other) < 0 {
		o, other = other, o
	}
	if o.OwnList != nil && o.Limits.KVBlocks == other.Limits.KVBlocks && !slices.Equal(o.OwnList, other.OwnList) {
		o.OwnList = o.OwnList.Union(other.OwnList)
	}
	if o.Device != "" && other.Device != "" && o.Device != other.Device {
		o.Device = severalDevices
	}
	o.Limits.KVBlocks = max(o.Limits.KVBlocks, other.Limits.KVBlocks)
	return o.Or(other)
}

// compareOwnList is positive if o is the better one to take the own list and the version from.
func (o Origin) compareOwnList(other Origin) int {
	return cmp.Or(
		min(len(o.OwnList), 1)-min(len(other.OwnList), 1),
		o.Limits.KVBlocks-other.Limits.KVBlocks,
		strings.Compare(o.EngineVersion, other.EngineVersion),
	)
}

// continuedBy is the origin of a table to which a running engine adds. That engine's own list is the
// current one, unless another replica of the same version has reported that of a larger cache.
func (o Origin) continuedBy(running Origin) Origin {
	upgraded := running.EngineVersion != "" && running.EngineVersion != o.EngineVersion
	if upgraded || running.OwnList != nil && running.Limits.KVBlocks >= o.Limits.KVBlocks {
		o.EngineVersion, o.OwnList = "", nil
	}
	return running.unite(o)
}
