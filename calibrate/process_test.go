package calibrate

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/configfiles"
)

// TestMain turns the test binary into a calibrating server if asked.
func TestMain(m *testing.M) {
	role := os.Getenv("CALIBRATE_TEST_ROLE")
	if role == "" {
		os.Exit(m.Run())
	}
	if err := child(role); err != nil {
		fmt.Println(err)
		os.Exit(1)
	}
}

const childSteps = 3000

func childShape(i int) bucketing.Shape { return decode(1+i%8, 8+i%7*(1+i%8)) }

func child(role string) error {
	if role == "replica" {
		return replica()
	}
	r := must(Start(context.Background(), must(FromEnv(limits)), echo))
	if role == "full" { // no file may grow past this, as on a full disk
		if err := syscall.Setrlimit(syscall.RLIMIT_FSIZE, &syscall.Rlimit{Cur: 400, Max: 400}); err != nil {
			return err
		}
	}
	for i := 0; i < childSteps || role == "endless"; i++ {
		must(r.Run(context.Background(), childShape(i), 0))
		if i%20 == 0 && role != "full" {
			time.Sleep(10 * time.Millisecond) // so that the run spans a save
		}
	}
	return r.Close()
}

func command(t *testing.T, role, path string) *exec.Cmd {
	cmd := exec.CommandContext(t.Context(), must(os.Executable()))
	cmd.Env = []string{"CALIBRATE_TEST_ROLE=" + role, "VLLM_HPU_CALIBRATE_BUCKETS=1", "VLLM_HPU_BUCKET_CFG=" + path}
	return cmd
}

func TestEightProcessesLoseNoCount(t *testing.T) {
	t.Parallel()
	path, want, ended := tempPath(t, "b.yaml"), bucketing.Usage{}, make(chan error)
	for range 8 {
		for i := range childSteps {
			want[childShape(i)]++
		}
		go func() {
			output, err := command(t, "finite", path).CombinedOutput()
			if err != nil {
				err = fmt.Errorf("%w: %s", err, output)
			}
			ended <- err
		}()
	}
	for range 8 {
		if err := <-ended; err != nil {
			t.Error(err)
		}
	}
	recording := must(configfiles.ReadUsage(configfiles.UsagePath(path)))
	if !maps.Equal(recording.Usage, want) || len(recording.Runs) != 8 {
		t.Errorf("%d steps of %d runs, want %d of 8", recording.Usage.Steps(), len(recording.Runs), want.Steps())
	}
}

// That a save follows each step within a second is checked on a fake clock, in
// TestSavesEverySecondAndOnlyWhenChanged. Here the kills aim at the moments around a save.
func TestSIGKILLLeavesFilesThatLoadAndGrow(t *testing.T) {
	t.Parallel()
	for i := range 6 {
		t.Run(fmt.Sprint(i), func(t *testing.T) {
			t.Parallel()
			path := tempPath(t, []string{"b.yaml", "b.csv"}[i%2])
			cmd := command(t, "endless", path)
			if err := cmd.Start(); err != nil {
				t.Fatal(err)
			}
			for deadline := time.Now().Add(time.Minute); time.Now().Before(deadline); time.Sleep(time.Millisecond) {
				if _, err := os.Stat(configfiles.UsagePath(path)); err == nil {
					break
				}
			}
			time.Sleep(time.Duration(i/2) * (saveInterval/2 - 5*time.Millisecond))
			if err := errors.Join(cmd.Process.Kill(), cmd.Wait()); !strings.Contains(err.Error(), "killed") {
				t.Fatal(err)
			}

			survived := usageBeside(path).Steps()
			if r := start(t, loading(t, path)); !r.Choice().FromFile || survived == 0 {
				t.Errorf("%d steps survived, and the next start chose %+v", survived, r.Choice())
			}
			serve(t, calibrating(t, path), decode(1, 1))
			if usageBeside(path).Steps() != survived+1 {
				t.Errorf("%d steps after adding one to %d", usageBeside(path).Steps(), survived)
			}
		})
	}
}

func TestAFullDiskIsReportedAndLeavesTheOldFiles(t *testing.T) {
	t.Parallel()
	path := tempPath(t, "b.yaml")
	serve(t, calibrating(t, path), decode(1, 1))
	before, counts := must(os.ReadFile(path)), usageBeside(path)

	output, err := command(t, "full", path).Output()
	if err == nil {
		t.Error("the save succeeded")
	}
	wantText(t, string(output), "save the traffic", syscall.EFBIG.Error())
	if !bytes.Equal(before, must(os.ReadFile(path))) || !maps.Equal(counts, usageBeside(path)) {
		t.Error("the old files changed")
	}
}
