package ampparity.training;

import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.HashSet;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.stream.IntStream;
import java.util.stream.Stream;
import org.bytedeco.javacpp.BytePointer;
import org.bytedeco.javacpp.Pointer;
import org.bytedeco.pytorch.LongOptional;
import org.bytedeco.pytorch.Module;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.global.torch;
import org.bytedeco.pytorch.global.torch.ScalarType;

/** These are the tensors of an exported model, in submodules that have Python's names. */
final class ModelWeights {
  private enum Role {
    PARAMETER,
    FROZEN,
    BUFFER,
    UNSAVED,
    CONSTANT
  }

  private record Weight(String name, Role role, Tensor tensor, byte dtype) {}

  private static final Map<String, Role> ROLES =
      Map.of(
          "parameter", Role.PARAMETER,
          "frozen", Role.FROZEN,
          "buffer", Role.BUFFER,
          "unsaved", Role.UNSAVED,
          "constant", Role.CONSTANT);

  /** libtorch recurses through the submodules. */
  private static final int MOST_PARTS_OF_A_NAME = 64;

  /** Strides may leave gaps, as those of a column do, but cannot ask for any amount of memory. */
  private static final int MOST_ROOM_FOR_AN_ELEMENT = 1 << 16;

  /** All that libtorch allocates starts at a multiple of so many bytes. */
  private static final int ALIGNMENT = 64;

  final Set<String> unsavedBuffers = new HashSet<>();

  private final Module root;
  private final List<Weight> weights = new ArrayList<>();
  private final Set<String> takenNames = new HashSet<>();
  // libtorch calls back into these, so they must live for as long as the model does.
  private final Map<String, Module> submodules = new LinkedHashMap<>();

  /** Reads them, and registers them with the root. */
  ModelWeights(Module root, Field described, SafetensorsReader reader) throws IOException {
    this.root = root;
    List<Field> fields = described.items();
    for (Field field : fields) {
      Weight weight = read(field, reader);
      weights.add(weight);
      if (weight.role() != Role.CONSTANT) {
        register(
            weight,
            field.get("name"),
            weight.role() == Role.PARAMETER || weight.role() == Role.FROZEN);
      }
    }
    // Only now, since a further name must not move its submodule ahead of others. Such names
    // count as buffers: they are saved, and not trained twice.
    for (int i = 0; i < fields.size(); i++) {
      for (Field alias : fields.get(i).get("aliases").items()) {
        register(weights.get(i), take(alias), false);
      }
    }
  }

  List<Tensor> tensors() {
    return weights.stream().map(Weight::tensor).toList();
  }

  Stream<String> names() {
    return weights.stream().map(Weight::name);
  }

  List<Pointer> parts() {
    List<Pointer> parts = new ArrayList<>(tensors());
    parts.addAll(submodules.values());
    return parts;
  }

  /** A graph has one mode for all its modules, and the dtypes that Python read are constants. */
  void requireAsExported(boolean isTraining) {
    submodules.forEach(
        (name, submodule) -> {
          if (submodule.is_training() != isTraining) {
            throw new IllegalStateException(
                """
                %s is in %s mode, and the model is not. An exported model has one mode. Call %s() \
                on that module in Python before the export, and in Java only on the whole model."""
                    .formatted(
                        name,
                        isTraining ? "evaluation" : "training",
                        isTraining ? "eval" : "train"));
          }
        });
    for (Weight weight : weights) {
      if (!weight.tensor().is_cpu()) {
        throw new IllegalStateException(
            weight.name()
                + " has been moved, and exported models run only on the CPU. Leave it there.");
      }
      ScalarType dtype = weight.tensor().scalar_type();
      if (dtype.value != weight.dtype()) {
        throw new IllegalStateException(
            """
            %s has been converted to %s, and this model's graph is right only if its weights keep \
            their dtypes. Convert the model in Python before the export."""
                .formatted(weight.name(), Summary.nameOf(dtype.intern())));
      }
    }
  }

  private Weight read(Field field, SafetensorsReader reader) throws IOException {
    Field name = take(field.get("name"));
    Role role = field.get("role").oneOf(ROLES);
    SafetensorsReader.Entry entry = reader.entries().get(name.text());
    name.require(entry != null, "is " + name.quoted() + ", which is not in the file");
    Tensor tensor = reader.read(entry);
    if (!field.get("strides").isNull() || !field.get("offset").isNull()) {
      try (Tensor stored = tensor) {
        tensor = laidOut(stored, field.get("strides"), field.get("offset"));
      }
    }
    field.require(
        role != Role.PARAMETER || tensor.is_floating_point() || tensor.is_complex(),
        "is a parameter, and its dtype has no gradients");
    return new Weight(name.text(), role, tensor, entry.type().dtype.value);
  }

  /** Returns a copy with Python's strides and alignment, since both choose kernels. */
  private static Tensor laidOut(Tensor stored, Field field, Field start) {
    long[] shape = stored.shape();
    long[] strides =
        field.isNull()
            ? IntStream.range(0, shape.length).mapToLong(stored::stride).toArray()
            : field.items().stream().mapToLong(Field::integer).toArray();
    long offset = start.isNull() ? 0 : start.integer();
    start.require(offset >= 0 && offset < ALIGNMENT, "must be from 0 to " + (ALIGNMENT - 1));
    field.require(strides.length == shape.length, "must have one for each dimension");
    double room = 0;
    for (int i = 0; i < shape.length; i++) {
      field.require(strides[i] >= 0, "must not be negative");
      room += (double) strides[i] * Math.max(shape[i] - 1, 0);
    }
    field.require(room <= (stored.numel() + 1.0) * MOST_ROOM_FOR_AN_ELEMENT, "are too large");
    Tensor memory = torch.empty(new long[] {offset + (long) room + 1}, stored.options(), null);
    Tensor tensor = memory.as_strided(shape, strides, new LongOptional(offset)).detach();
    Tensor target = tensor;
    Tensor source = stored;
    for (int i = 0; i < shape.length; i++) {
      if (strides[i] == 0 && shape[i] > 1) { // copy_ refuses to write to one place twice
        target = target.narrow(i, 0, 1);
        source = source.narrow(i, 0, 1);
      }
    }
    target.copy_(source);
    return tensor;
  }

  private Field take(Field name) {
    name.require(takenNames.add(name.text()), "is " + name.quoted() + ", which is taken");
    return name;
  }

  private void register(Weight weight, Field field, boolean asParameter) {
    String name = field.text();
    List<String> parts = List.of(name.split("\\.", -1));
    field.require(
        parts.size() <= MOST_PARTS_OF_A_NAME && !parts.contains("") && name.indexOf(0) < 0,
        "is " + field.quoted() + ", which is no name of a module's tensor");
    if (asParameter) {
      boolean isTrained = weight.role() == Role.PARAMETER;
      ownerOf(name).register_parameter(lastPartOf(name), weight.tensor(), isTrained);
    } else {
      ownerOf(name).register_buffer(lastPartOf(name), weight.tensor());
    }
    if (weight.role() == Role.UNSAVED) {
      unsavedBuffers.add(name);
    }
  }

  private Module ownerOf(String name) {
    if (!name.contains(".")) {
      return root;
    }
    String path = name.substring(0, name.lastIndexOf('.'));
    if (!submodules.containsKey(path)) {
      Module submodule = new Module();
      ownerOf(path).register_module(lastPartOf(path), submodule);
      submodules.put(path, submodule);
    }
    return submodules.get(path);
  }

  private static BytePointer lastPartOf(String name) {
    return utf8(name.substring(name.lastIndexOf('.') + 1));
  }

  static BytePointer utf8(String text) {
    return new BytePointer(text, StandardCharsets.UTF_8);
  }
}
