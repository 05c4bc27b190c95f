package ampparity.training;

import static java.nio.charset.StandardCharsets.UTF_8;
import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatThrownBy;

import ampparity.amp.GradScaler;
import java.io.IOException;
import java.io.RandomAccessFile;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.bytedeco.javacpp.PointerScope;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.EnumSource;

/** Every output that Java can write replaces its own earlier file, and no other. */
class OutputTest {
  private static final Path RELEASED = Path.of("../../tests/released");

  private final PointerScope scope = new PointerScope();
  @TempDir Path folder;

  enum Writer {
    CHECKPOINT,
    WEIGHTS,
    TENSORS,
    TRACE;

    /** Each call writes another model. */
    void write(Path file) throws IOException {
      Dense model = new Dense(3, 2);
      GradScaler scaler = GradScaler.builder().build();
      switch (this) {
        case CHECKPOINT ->
            new Checkpoint(model, List.of(), scaler)
                .save(file, new Checkpoint.Progress(0, 0, Map.of()));
        case WEIGHTS -> Checkpoint.saveWeights(file, model);
        case TENSORS -> Safetensors.write(file, Map.of("weight", model.weight()));
        case TRACE -> new Recorder(file, model, List.of(), scaler).close();
      }
    }
  }

  @AfterEach
  void closeScope() {
    scope.close();
  }

  private byte[] bytesOf(Writer writer) throws IOException {
    Path file = folder.resolve("ours").resolve(writer.name());
    writer.write(file);
    return Files.readAllBytes(file);
  }

  private Map<String, byte[]> filesOtherThan(Writer writer) throws IOException {
    Map<String, byte[]> files = new HashMap<>();
    files.put("notes", "Written about amp-parity-trace.".getBytes(UTF_8));
    files.put("one byte", new byte[1]);
    files.put("data set", "{\"text\":\"amp-parity-trace\",\"format\":[]}\n".getBytes(UTF_8));
    files.put("deep", "[".repeat(100_000).getBytes(UTF_8));
    files.put("pretrained", SafetensorsTest.file("{'__metadata__':{'format':'pt'}}", 0));
    String mention = "{'__metadata__':{'about':{'format':'amp-parity-checkpoint'}}}";
    files.put("mention", SafetensorsTest.file(mention, 0));
    files.put("exported", Files.readAllBytes(RELEASED.resolve("version-1/model.safetensors")));
    for (Writer other : Writer.values()) {
      if (other != writer) {
        files.put(other.name(), bytesOf(other));
      }
    }
    return files;
  }

  @ParameterizedTest
  @EnumSource
  void aForeignFileAndOursOfAnotherKindStayAsTheyAre(Writer writer) throws IOException {
    Map<String, byte[]> others = filesOtherThan(writer);
    Path theirs = Files.createDirectory(folder.resolve("theirs"));
    for (String name : others.keySet()) {
      Path file = Files.write(theirs.resolve(name), others.get(name));
      Path link = Files.createSymbolicLink(folder.resolve(name), file);
      for (Path path : List.of(file, link, folder.resolve("new " + name + "/../theirs/" + name))) {
        assertThatThrownBy(() -> writer.write(path), path.toString())
            .isInstanceOf(CheckpointException.class)
            .hasMessageContainingAll(path.toString(), "another path");
        assertThat(file).hasBinaryContent(others.get(name));
      }
    }
    assertThat(theirs.toFile().list()).containsExactlyInAnyOrderElementsOf(others.keySet());
    assertThatThrownBy(() -> writer.write(theirs)).hasMessageContaining("is a folder");
  }

  @ParameterizedTest
  @EnumSource
  void itsOwnEarlierFileIsReplacedEvenIfTruncatedOrEmpty(Writer writer) throws IOException {
    byte[] whole = bytesOf(writer);
    for (int length : new int[] {whole.length, whole.length - 1, 0}) {
      Path file = Files.write(folder.resolve("file"), Arrays.copyOf(whole, length));
      writer.write(file);
      assertThat(Files.readAllBytes(file)).isNotEmpty().isNotEqualTo(Arrays.copyOf(whole, length));
    }
  }

  @Test
  void whatPythonAndEarlierReleasesWroteIsOursToo() throws IOException {
    Map<Writer, String> stored =
        Map.of(
            Writer.CHECKPOINT, "2e677df/checkpoints/reference.safetensors",
            Writer.TRACE, "version-1/trace.jsonl");
    for (Writer writer : stored.keySet()) {
      Path original = RELEASED.resolve(stored.get(writer));
      Path copy = Files.copy(original, folder.resolve(writer.name()));
      writer.write(copy);
      assertThat(Files.mismatch(original, copy)).isNotNegative();
    }
  }

  @Test
  void aPipeIsWrittenToAndNotReplaced() throws Exception {
    Path pipe = folder.resolve("pipe");
    assertThat(new ProcessBuilder("mkfifo", pipe.toString()).start().waitFor()).isZero();
    try (RandomAccessFile reader = new RandomAccessFile(pipe.toFile(), "rw")) {
      Writer.TRACE.write(pipe);
      assertThat(Files.isRegularFile(pipe)).isFalse();
      assertThat(reader.readLine()).contains("amp-parity-trace");
    }
  }

  @Test
  void aWriteThatFailsLeavesTheOldFileAndNoDraft() throws IOException {
    Path file = folder.resolve("file");
    Writer.TRACE.write(file);
    byte[] before = Files.readAllBytes(file);
    Output.Content halfWritten =
        draft -> {
          draft.write(UTF_8.encode("half"));
          throw new IOException("No space left");
        };
    assertThatThrownBy(() -> new Output(file, FileKind.TRACE).write(halfWritten))
        .hasMessageContainingAll("No space left", "is as it was");
    assertThat(file).hasBinaryContent(before);
    assertThat(folder.toFile().list()).containsExactly("file");
  }

  @Test
  void aRefusalCanComeBeforeTheWork() throws IOException {
    Path file = folder.resolve("file");
    new Output(file, FileKind.CHECKPOINT).requireWritable();
    assertThat(folder).isEmptyDirectory();
    Writer.WEIGHTS.write(file);
    assertThatThrownBy(new Output(file, FileKind.CHECKPOINT)::requireWritable)
        .hasMessageContaining("is not a checkpoint");
    assertThatThrownBy(new Output(file.resolve("below"), FileKind.CHECKPOINT)::requireWritable)
        .hasMessageContaining("cannot be written");
  }

  @Test
  void theDraftsOfADeadProcessGoButNotWhatTheyLinkTo() throws IOException {
    Path kept = Files.createFile(Files.createDirectory(folder.resolve("kept")).resolve("work"));
    Files.createFile(folder.resolve("file.999999999.1.partial"));
    Path pythons = Files.createDirectory(folder.resolve("file.999999999.2.partial"));
    Files.createFile(pythons.resolve("file"));
    Files.createSymbolicLink(folder.resolve("file.999999999.3.partial"), kept.getParent());
    String alive = "file." + ProcessHandle.current().pid() + ".0.partial";
    Files.createFile(folder.resolve(alive));
    Writer.WEIGHTS.write(folder.resolve("file"));
    assertThat(folder.toFile().list()).containsExactlyInAnyOrder("file", "kept", alive);
    assertThat(kept).exists();
  }
}
