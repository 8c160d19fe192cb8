package calibrate

import (
	"bufio"
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/rs/zerolog"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/configfiles"
)

func automatic(t testing.TB, dir string, more ...string) Config {
	return configFor(t, append(more, "BUCKETWARM_AUTO="+dir)...)
}

// enoughTraffic is sixty short requests.
func enoughTraffic() []bucketing.Shape {
	var shapes []bucketing.Shape
	for i := range 60 {
		shapes = append(shapes, prefill(1, 20+i, 0), decode(1+i%2, 2+i%2))
	}
	return shapes
}

func historyTables(dir string) []string {
	return must(filepath.Glob(filepath.Join(dir, "*", "*", "*", "traffic", "*.usage.csv")))
}

func TestTheSecondStartPlansFromTheFirst(t *testing.T) {
	dir := t.TempDir()
	config, log := logged(automatic(t, dir))
	config.Strict = true
	serve(t, config, enoughTraffic()...)
	wantText(t, log.String(), "chose the engine's own list, since the history has only 0 of")

	second := start(t, config)
	own := len(config.Rules.Default())
	if got := second.Status().Graphs; got >= own || !second.Choice().FromFile {
		t.Errorf("the second start warmed %d graphs, and the own list has %d", got, own)
	}
	wantText(t, log.String(), fmt.Sprintf("in place of the engine's own %d, planned from 120 recorded steps", own))
	if tables := historyTables(dir); len(tables) != 1 {
		t.Errorf("a start without traffic left a table: %v", tables)
	}
}

func TestANamedFileWinsOverTheHistoryWhichStillGrows(t *testing.T) {
	dir := t.TempDir()
	serve(t, automatic(t, dir), enoughTraffic()...)
	path := write(t, "old.txt", "(1, 512, 0)\n(1, 512, 8)\n(8, 1, 64)\n")
	config := automatic(t, dir, "VLLM_HPU_BUCKET_CFG="+path)
	if got := serve(t, config, decode(1, 1)); got[0] != decode(8, 64) || len(historyTables(dir)) != 2 {
		t.Errorf("the step ran in %v, and the tables are %v", got, historyTables(dir))
	}
}

func TestAFolderThatCannotBeWrittenStopsNeitherStartNorShutdown(t *testing.T) {
	config, log := logged(automatic(t, write(t, "not-a-folder", "")))
	config.Strict = true
	serve(t, config, decode(1, 1))
	wantText(t, log.String(), "not a directory")
}

func TestALongRunStartsATableEachDay(t *testing.T) {
	dir := t.TempDir()
	synctest.Test(t, func(t *testing.T) {
		saver := must(NewSaver(envOf(t, "BUCKETWARM_AUTO="+dir), configfiles.Origin{Engine: "builtin"}, configFor(t).Log))
		for range 2 {
			saver.Record(decode(1, 1))
			time.Sleep(tableLifetime + time.Minute)
		}
		if err := saver.Close(); err != nil {
			t.Fatal(err)
		}
	})
	if tables := historyTables(dir); len(tables) != 2 {
		t.Errorf("got the tables %v", tables)
	}
}

func TestOneLineSaysWhenARestartWouldGain(t *testing.T) {
	config, log := logged(automatic(t, t.TempDir()))
	saver := must(NewSaver(config.Env, config.origin(), config.Log))
	onlyTheLargest := bucketing.NewSet(prefill(1, 512, 0), prefill(1, 512, 8), decode(8, 64))
	if err := saver.Use(config.Rules, onlyTheLargest); err != nil {
		t.Fatal(err)
	}
	for _, bucket := range config.Rules.Default() {
		for range 30 {
			saver.AddStep([]bucketing.Shape{bucket}, trueTime(bucket))
		}
	}
	for _, shape := range enoughTraffic() {
		saver.Record(shape)
	}
	if err := saver.Close(); err != nil || saver.RestartGain() != nil {
		t.Fatalf("got %v, and a gain before any check", err)
	}

	saver.checkGain(config.Auto)
	saver.checkGain(config.Auto)
	if gain := saver.RestartGain(); gain == nil || *gain < 0.5 || strings.Count(log.String(), "a restart would cut") != 1 {
		t.Errorf("got the gain %v and the log\n%s", gain, log)
	}
}

// replica serves until it is killed. After each step it prints how many it has run.
func replica() error {
	config := must(FromEnv(limits))
	config.Log = zerolog.New(os.Stderr).Level(zerolog.WarnLevel)
	r := must(Start(context.Background(), config, echo))
	must(r.Run(context.Background(), signature(must(strconv.Atoi(os.Getenv("CALIBRATE_TEST_ID")))), 0))
	for i := 1; ; i++ {
		if _, err := r.Run(context.Background(), childShape(i), 0); err != nil {
			return err
		}
		fmt.Println(i)
		time.Sleep(time.Millisecond)
	}
}

// runAndKill kills a replica once it has run for that long, and returns when each of its steps ended.
func runAndKill(t *testing.T, dir string, id int, lifetime time.Duration) (stepsEnded []time.Time) {
	cmd := exec.CommandContext(t.Context(), must(os.Executable()))
	cmd.Env = []string{"CALIBRATE_TEST_ROLE=replica", "BUCKETWARM_AUTO=" + dir, fmt.Sprint("CALIBRATE_TEST_ID=", id)}
	var log strings.Builder
	cmd.Stderr = &log
	lines := bufio.NewScanner(must(cmd.StdoutPipe()))
	if err := cmd.Start(); err != nil {
		t.Error(err)
		return nil
	}
	for lines.Scan() {
		stepsEnded = append(stepsEnded, time.Now())
		if time.Since(stepsEnded[0]) > lifetime {
			_ = cmd.Process.Kill() // it may be dead already
		}
	}
	if err := cmd.Wait(); !strings.Contains(fmt.Sprint(err), "killed") || log.Len() > 0 {
		t.Errorf("replica %d ended with %v, and warned:\n%s", id, err, &log)
	}
	return stepsEnded
}

// Eight replicas share a folder, and each is killed and started again while the others write. Any
// file that one of them could not read would be a warning in its log.
func TestFiguresReplicasKilledAtRandom(t *testing.T) {
	if testing.Short() {
		t.Skip("runs sixteen processes for some seconds")
	}
	const replicas, lives = 8, 2
	dir := t.TempDir()
	stepsEnded := make([][]time.Time, replicas*lives)
	var running sync.WaitGroup
	for i := range replicas {
		running.Go(func() {
			rng := rand.New(rand.NewPCG(uint64(i), 1))
			for id := i * lives; id < (i+1)*lives; id++ {
				stepsEnded[id] = runAndKill(t, dir, id, time.Duration(2500+rng.IntN(2000))*time.Millisecond)
			}
		})
	}
	running.Wait()

	savedSteps := make([]int64, len(stepsEnded))
	for _, table := range historyTables(dir) {
		usage := must(configfiles.ReadUsage(table)).Usage
		for id := range savedSteps {
			if usage[signature(id)] > 0 {
				savedSteps[id] += usage.Steps() - usage[signature(id)]
			}
		}
	}
	var mostLost time.Duration
	for id, ended := range stepsEnded {
		// A replica may be killed between a step and its line, so it can have saved one more.
		saved := min(savedSteps[id], int64(len(ended)))
		if saved == 0 {
			t.Fatalf("replica %d saved none of its %d steps", id, len(ended))
		}
		mostLost = max(mostLost, ended[len(ended)-1].Sub(ended[saved-1]))
	}
	t.Logf("the most that a killed replica lost: %v", mostLost.Round(time.Millisecond))
}

// signature is a step that only one replica runs, by which the test knows its table.
func signature(id int) bucketing.Shape { return prefill(1, 100+id, 0) }
