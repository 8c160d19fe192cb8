package known_test

import (
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"io/fs"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/bucketwarm/bucketwarm/internal/engines/known"
)

const module = "github.com/bucketwarm/bucketwarm/"

// homes has the folders of each engine, by the last part of their path.
var homes = map[string]string{
	"builtin":    "builtin",
	"vllm-gaudi": "gaudi",
	"vllm":       "vllm",
	"sglang":     "sglang",
	"sglang-jax": "sglangjax",
}

// ownFolders are where an engine's name and packages may be used.
func ownFolders(engine string) []string {
	return []string{"bucketing/" + homes[engine], "internal/engines/" + homes[engine]}
}

// exceptions lists, for a folder, the engines that it may use besides its own.
var exceptions = map[string][]string{
	"internal/engines/known": known.Names(),
	// The stand-ins for tests play each engine.
	"internal/testkit": known.Names(),
	// The built-in engine has the default sets and the admissible shapes of vllm-gaudi.
	"bucketing/builtin": {"vllm-gaudi"},
	// The program vllm starts both that engine and vllm-gaudi.
	"internal/engines/vllmserve": {"vllm"},
	// This is the built-in engine itself, as a process.
	"internal/builtin": {"builtin"},
}

func within(file, folder string) bool { return file == folder || strings.HasPrefix(file, folder+"/") }

func mayUse(file, engine string) bool {
	for folder, engines := range exceptions {
		if within(file, folder) && slices.Contains(engines, engine) {
			return true
		}
	}
	return slices.ContainsFunc(ownFolders(engine), func(folder string) bool { return within(file, folder) })
}

// engineIn returns the engine that a string literal names or imports, or "".
func engineIn(literal string) string {
	for _, engine := range known.Names() {
		imports := func(folder string) bool { return within(literal, module+folder) }
		if literal == engine || slices.ContainsFunc(ownFolders(engine), imports) {
			return engine
		}
	}
	return ""
}

// strayUses lists each place outside tests where an engine is named or imported and may not be.
func strayUses(tree fs.FS) ([]string, error) {
	var uses []string
	positions := token.NewFileSet()
	err := fs.WalkDir(tree, ".", func(file string, _ fs.DirEntry, err error) error {
		if err != nil || path.Ext(file) != ".go" || strings.HasSuffix(file, "_test.go") {
			return err
		}
		source, err := fs.ReadFile(tree, file)
		if err != nil {
			return err
		}
		syntax, err := parser.ParseFile(positions, file, source, parser.SkipObjectResolution)
		if err != nil {
			return err
		}
		for node := range ast.Preorder(syntax) {
			literal, ok := node.(*ast.BasicLit)
			if !ok || literal.Kind != token.STRING {
				continue
			}
			text, _ := strconv.Unquote(literal.Value) // the parser has accepted it
			if engine := engineIn(text); engine != "" && !mayUse(file, engine) {
				uses = append(uses, fmt.Sprintf("%s:%d uses %s", file, positions.Position(literal.Pos()).Line, engine))
			}
		}
		return nil
	})
	return uses, err
}

func TestAnEngineIsNamedOnlyInItsOwnFolders(t *testing.T) {
	for _, engine := range known.Names() {
		if homes[engine] == "" {
			t.Fatalf("add the folder of %s to homes", engine)
		}
	}
	uses, err := strayUses(os.DirFS("../../.."))
	if err != nil {
		t.Fatal(err)
	}
	for _, use := range uses {
		t.Errorf("%s: ask its rules or its Definition", use)
	}
}

func TestStrayUsesAreFound(t *testing.T) {
	file := func(source string) *fstest.MapFile { return &fstest.MapFile{Data: []byte("package p\n" + source)} }
	uses, err := strayUses(fstest.MapFS{
		"cmd/name.go":               file("var cuda = engine == `vllm`"),
		"cmd/name_test.go":          file(`const engine = "vllm"`),
		"cmd/prose.go":              file(`const help = "as in vllm serve"`),
		"cmd/type.go":               file(`import "` + module + `bucketing/gaudi"`),
		"bucketing/sglang/rules.go": file(`const Name, other = "sglang", "vllm"`),
	})
	want := []string{"bucketing/sglang/rules.go:2 uses vllm", "cmd/name.go:2 uses vllm", "cmd/type.go:2 uses vllm-gaudi"}
	if err != nil || !slices.Equal(uses, want) {
		t.Errorf("got %q, %v; want %q", uses, err, want)
	}
}
