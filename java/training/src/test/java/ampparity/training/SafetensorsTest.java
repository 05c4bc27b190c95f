package ampparity.training;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatIllegalArgumentException;
import static org.assertj.core.api.Assertions.assertThatThrownBy;

import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import java.util.function.UnaryOperator;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.Module;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.global.torch;
import org.bytedeco.pytorch.global.torch.ScalarType;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.CsvSource;
import org.junit.jupiter.params.provider.MethodSource;

/** Tensors whose memory is not just their values, and files that others wrote. */
class SafetensorsTest {
  private final PointerScope scope = new PointerScope();
  private Path file;

  @BeforeEach
  void choose(@TempDir Path folder) {
    file = folder.resolve("tensors");
  }

  @AfterEach
  void closeScope() {
    scope.close();
  }

  /** A file with this header, in which single quotes stand for double ones, and zeros for data. */
  static byte[] file(String json, int dataBytes) {
    byte[] header = json.replace('\'', '"').getBytes(StandardCharsets.UTF_8);
    ByteBuffer bytes = ByteBuffer.allocate(8 + header.length + dataBytes);
    return bytes.order(ByteOrder.LITTLE_ENDIAN).putLong(header.length).put(header).array();
  }

  static List<UnaryOperator<Tensor>> lazyViews() {
    return List.of(Tensor::conj, Tensor::_neg_view, tensor -> tensor.conj()._neg_view());
  }

  private static Tensor complex() {
    return torch.view_as_complex(torch.randn(3, 2));
  }

  @ParameterizedTest
  @MethodSource("lazyViews")
  void aLazyViewIsWrittenByItsValues(UnaryOperator<Tensor> view) throws IOException {
    Tensor lazy = view.apply(complex());
    Safetensors.write(file, Map.of("t", lazy));
    assertThat(torch.equal(Safetensors.read(file).get("t"), lazy)).isTrue();
  }

  @ParameterizedTest
  @MethodSource("lazyViews")
  void aLazyViewIsSummarisedByItsValues(UnaryOperator<Tensor> view) {
    Tensor base = complex();
    Tensor lazy = view.apply(base);
    assertThat(Summary.of(lazy)).isEqualTo(Summary.of(lazy.clone()));
    assertThat(Summary.of(lazy).digest()).isNotEqualTo(Summary.of(base).digest());
  }

  @ParameterizedTest
  @MethodSource("lazyViews")
  void aLazyViewIsLoadedWithTheStoredValues(UnaryOperator<Tensor> view) throws IOException {
    Tensor stored = complex();
    Safetensors.write(file, Map.of("t", stored));
    Module model = new Module();
    Tensor buffer = model.register_buffer("t", view.apply(complex()));
    Checkpoint.loadWeights(file, model);
    assertThat(torch.equal(buffer, stored)).isTrue();
  }

  @Test
  void aCompressedSparseTensorIsWrittenByItsValues() throws IOException {
    Tensor dense = torch.eye(3);
    Safetensors.write(file, Map.of("t", dense.to_sparse_csr()));
    assertThat(torch.equal(Safetensors.read(file).get("t"), dense)).isTrue();
  }

  /** The header is the one that the safetensors package writes for such a tensor. */
  @Test
  void float4IsCountedSinglyInAFileAndInPairsInTorch() throws IOException {
    Files.write(file, file("{'w':{'dtype':'F4','shape':[2,6],'data_offsets':[0,6]}}", 6));
    Tensor pairs = Safetensors.read(file).get("w");
    assertThat(pairs.scalar_type().intern()).isEqualTo(ScalarType.Float4_e2m1fn_x2);
    assertThat(pairs.shape()).containsExactly(2, 3);
    Path ours = file.resolveSibling("ours");
    Safetensors.write(ours, Map.of("w", pairs));
    assertThat(ours)
        .content(StandardCharsets.ISO_8859_1)
        .contains("\"data_offsets\":[0,6],\"dtype\":\"F4\",\"shape\":[2,6]");
  }

  @ParameterizedTest
  @CsvSource({
    "F6_E2M3, 4, 'holds w as F6_E2M3, and torch has no 6-bit floats'",
    "F6_E3M2, 4, 'holds w as F6_E3M2, and torch has no 6-bit floats'",
    "F4, '2,3', 'holds w as F4 of the shape [2, 3], which torch cannot pack'",
    "F4, '', malformed"
  })
  void whatTorchCannotHoldIsNamed(String dtype, String shape, String words) throws IOException {
    String header = "{'w':{'dtype':'%s','shape':[%s],'data_offsets':[0,3]}}";
    Files.write(file, file(header.formatted(dtype, shape), 3));
    assertThatThrownBy(() -> Safetensors.read(file)).hasMessageContaining(words);
  }

  @Test
  void aTensorCannotTakeThePlaceOfTheMetadata() {
    assertThatIllegalArgumentException()
        .isThrownBy(() -> Safetensors.write(file, Map.of("__metadata__", torch.ones(1))));
    assertThat(file).doesNotExist();
  }

  @Test
  void anyJsonFileIsAnIndexOfShards() throws IOException {
    Dense saved = new Dense(3, 2);
    Safetensors.write(file.resolveSibling("one"), Map.of("weight", saved.weight()));
    Safetensors.write(file.resolveSibling("two"), Map.of("bias", saved.bias()));
    Path index = file.resolveSibling("model.safetensors.index.fp16.json");
    Files.writeString(index, "\uFEFF{\"weight_map\":\r\n{\"weight\":\"one\",\"bias\":\"two\"}}");
    Dense loaded = new Dense(3, 2);
    Checkpoint.loadWeights(index, loaded);
    assertThat(torch.equal(loaded.weight(), saved.weight())).isTrue();
    Path config = Files.writeString(file.resolveSibling("config.json"), "{\"layers\": 2}");
    assertThatThrownBy(() -> Checkpoint.loadWeights(config, loaded))
        .hasMessageContaining("is no index of shards");
  }
}
