package ampparity.training;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatThrownBy;

import com.google.gson.JsonParser;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.Map;
import java.util.TreeMap;
import java.util.stream.Stream;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.Module;
import org.bytedeco.pytorch.Scalar;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.global.torch;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.CsvSource;
import org.junit.jupiter.params.provider.ValueSource;

/** tests/export/test_pretrained.py has Hugging Face load what is written. */
class PretrainedTest {
  private static final String DESCRIPTION =
      """
      {configs: {'config.json': 'one'},
       tensors: {
         'model.safetensors': {
           renamed: 'body',
           column: {view: 'body', shape: [2], strides: [3], offset: 1},
           twice: {join: ['body', 'body'], dimension: 1}},
         'wrapper.safetensors': {head: 'head'}},
       omitted: {base: '2144df1c'}}
      """;

  private final PointerScope scope = new PointerScope();
  private final Module model = new Module();
  private final Tensor body = add("body", torch.randn(2, 3));
  private final Tensor head = add("head", torch.ones(1));
  private final Tensor base = add("base", torch.zeros(1));

  @TempDir Path folder;

  @AfterEach
  void close() {
    scope.close();
  }

  private Tensor add(String name, Tensor tensor) {
    model.register_buffer(name, tensor);
    return tensor;
  }

  private void save(String description) throws IOException {
    Pretrained.save(folder, model, JsonParser.parseString(description));
  }

  private Map<String, String> contents() throws IOException {
    Map<String, String> contents = new TreeMap<>();
    try (Stream<Path> files = Files.list(folder)) {
      for (Path file : files.toList()) {
        contents.put(file.getFileName().toString(), Arrays.toString(Files.readAllBytes(file)));
      }
    }
    return contents;
  }

  private void assertRefused(String description, String words) throws IOException {
    Map<String, String> before = contents();
    assertThatThrownBy(() -> save(description))
        .isInstanceOf(CheckpointException.class)
        .hasMessageContaining(words);
    assertThat(contents()).isEqualTo(before);
  }

  @Test
  void ourEarlierSaveIsReplacedAndATokenizerStays() throws IOException {
    Files.writeString(folder.resolve("tokenizer_config.json"), "mine");
    save(DESCRIPTION);
    body.add_(new Scalar(1));
    save(DESCRIPTION.replace("'one'", "'two'"));
    save(DESCRIPTION.replace("'one'", "'three'"));
    Map<String, Tensor> saved = Safetensors.read(folder.resolve("model.safetensors"));
    assertThat(torch.equal(saved.get("renamed"), body)).isTrue();
    assertThat(torch.equal(saved.get("column"), body.select(1, 1))).isTrue();
    assertThat(torch.equal(saved.get("twice"), body.repeat(1, 2))).isTrue();
    assertThat(Safetensors.read(folder.resolve("wrapper.safetensors"))).containsOnlyKeys("head");
    assertThat(folder.resolve("config.json")).hasContent("three");
    assertThat(folder.resolve("tokenizer_config.json")).hasContent("mine");
    assertThat(contents()).hasSize(4);
  }

  @ParameterizedTest
  @ValueSource(
      strings = {
        "model.safetensors",
        "wrapper.safetensors",
        "config.json",
        "generation_config.json",
        "adapter_config.json",
        "pytorch_model.bin",
        "model.safetensors.index.json",
        "model-00001-of-00002.safetensors"
      })
  void aPartOfAnotherModelIsRefused(String name) throws IOException {
    Files.writeString(folder.resolve(name), "mine");
    assertRefused(DESCRIPTION, name);
  }

  @Test
  void aConfigThatTheUserHasEditedIsKept() throws IOException {
    save(DESCRIPTION);
    Files.writeString(folder.resolve("config.json"), "one, with labels");
    body.add_(new Scalar(1));
    assertRefused(DESCRIPTION, "config.json is not a configuration that amp-parity wrote");
  }

  @ParameterizedTest
  @ValueSource(booleans = {false, true})
  void nanReplacesNoFileOfAGoodSave(boolean isInTheWrapper) throws IOException {
    save(DESCRIPTION);
    body.add_(new Scalar(isInTheWrapper ? 1 : Double.NaN));
    head.add_(new Scalar(isInTheWrapper ? Double.NaN : 1));
    assertRefused(DESCRIPTION.replace("'one'", "'two'"), "would have inf or NaN");
  }

  @Test
  void aChangedWeightIsNotLeftOut() throws IOException {
    base.add_(new Scalar(1));
    assertRefused(DESCRIPTION, "base has changed since the export");
  }

  @Test
  void aModelWithNoFolderSaysWhy() throws IOException {
    assertRefused("null", "no Hugging Face model");
    assertRefused("{refusal: 'It has several.'}", "It has several. Checkpoint.saveWeights");
  }

  @ParameterizedTest
  @CsvSource({
    "config.json, ../config.json",
    "model.safetensors, ../model.safetensors",
    "wrapper.safetensors, notes.txt",
    "wrapper.safetensors, adapter_model.safetensors",
    "omitted, other",
    "renamed: 'body', renamed: 'leg'",
    "renamed: 'body', renamed: null",
    "offset: 1, offset: 3",
    "offset: 1, offset: -1",
    "strides: [3], strides: []",
    "strides: [3], strides: [-1]",
    "shape: [2], shape: [9223372036854775807]",
    "dimension: 1, dimension: 2"
  })
  void aMalformedDescriptionWritesNothing(String right, String wrong) throws IOException {
    assertThat(DESCRIPTION).contains(right);
    assertRefused(DESCRIPTION.replace(right, wrong), "malformed");
  }
}
