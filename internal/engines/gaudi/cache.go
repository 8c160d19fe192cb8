package gaudi

import (
	"fmt"
	"io/fs"
	"os"
	"regexp"
	"slices"
	"strings"

	"github.com/bucketwarm/bucketwarm/internal/engines/cmdline"
)

// cacheEnv sets up the recipe cache: its folder, whether to empty it first, and its size in megabytes.
func cacheEnv(dir string, maxBytes int64) []string {
	return []string{fmt.Sprintf("PT_HPU_RECIPE_CACHE_CONFIG=%s,False,%d", dir, max(1, maxBytes>>20))}
}

var (
	// graphVariables are those of the bridge, of the engine, and of the script in Intel's image.
	graphVariables = regexp.MustCompile(`^(PT_\w+|VLLM_\w+|QUANT_CONFIG|MODEL|DTYPE|TENSOR_PARALLEL_SIZE|EXTRA_ARGS)=`)
	// otherVariables match those too, but name an address, a secret or a file of ours. Kubernetes
	// sets some for each service whose name starts with vllm.
	otherVariables = regexp.MustCompile(`^VLLM_(\w*(HOST|PORT|KEY|INSTANCE_ID|LOGGING)|HPU_CALIBRATE|HPU_BUCKET_CFG)`)

	addressFlags = []string{"--host", "--port", "--uds", "--api-key", "--hf-token", "--served-model-name"}
)

// cacheKey lists what a recipe depends on besides the installed packages. The engine does not notice a
// change of device, driver, data type or parallelism, and any setting may hide one of the last two.
func cacheKey(cmd cmdline.Command) []string {
	flags, _ := cmdline.Parse(cmd.Args, spellings) // a bad --config file has been reported
	var key []string
	for _, arg := range flags.Without(cmd, addressFlags...).Args {
		key = append(key, arg, smallText(arg))
	}
	for _, entry := range slices.Sorted(slices.Values(cmd.Env)) {
		if graphVariables.MatchString(entry) && !otherVariables.MatchString(entry) {
			key = append(key, entry)
		}
	}
	root := os.DirFS("/")
	driver, _ := fs.ReadFile(root, "sys/module/habanalabs/version") // it is absent where /sys is hidden
	return slices.Concat(key, deviceModels(root), []string{string(driver)})
}

// smallText is the content of a file such as a start script or a --config file, or "" if path names none.
func smallText(path string) string {
	info, err := os.Stat(path)
	if err != nil || !info.Mode().IsRegular() || info.Size() > 1<<20 {
		return ""
	}
	text, _ := os.ReadFile(path) // one that cannot be read cannot be run
	return string(text)
}

// deviceModels lists the PCI device ids of the kinds of Gaudi in a machine. It goes by Habana's vendor
// id, since other accelerators are in the same class.
func deviceModels(root fs.FS) []string {
	devices, _ := fs.Glob(root, "sys/class/accel/accel*/device") // the pattern is valid
	var models []string
	for _, device := range devices {
		vendor, err := fs.ReadFile(root, device+"/vendor")
		if err == nil && strings.TrimSpace(string(vendor)) == "0x1da3" {
			model, _ := fs.ReadFile(root, device+"/device") // it is a Gaudi all the same
			models = append(models, string(model))
		}
	}
	slices.Sort(models)
	return slices.Compact(models)
}
