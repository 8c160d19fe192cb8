package wrap

import (
	"path/filepath"
	"strings"

	"github.com/bucketwarm/bucketwarm/internal/auto"
	"github.com/bucketwarm/bucketwarm/internal/engines/cmdline"
)

// withCompileCache points the engine's compile cache into the folder of BUCKETWARM_AUTO, unless the
// user has set one.
func (r *Run) withCompileCache(cmd cmdline.Command) cmdline.Command {
	if r.options.Env.AutoDir == "" || r.engine.CacheEnv == nil {
		return cmd
	}
	name, _, _ := strings.Cut(r.engine.CacheEnv("", 0)[0], "=")
	if _, set := cmd.Inner().LookupEnv(name); set {
		return cmd
	}
	dir, err := auto.CacheDir(r.options.Env.AutoDir, r.cacheIdentity())
	if err == nil {
		dir, err = filepath.Abs(dir) // a script may change its folder
	}
	if err != nil {
		r.log.Warn().Err(err).Msg("starting without a compile cache")
		return cmd
	}
	return cmd.WithDefaultEnv(r.engine.CacheEnv(dir, auto.MaxCacheBytes)...)
}

// cacheIdentity changes with whatever could make a compiled graph stale.
func (r *Run) cacheIdentity() string {
	cmd := r.options.Command
	parts := append([]string{r.engine.Name, r.settings.Model}, cmd.InstalledPackages()...)
	if r.engine.CacheKey != nil {
		parts = append(parts, r.engine.CacheKey(cmd.Inner())...)
	}
	return strings.Join(parts, "\x00")
}
