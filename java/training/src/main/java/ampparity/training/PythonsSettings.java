package ampparity.training;

import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.function.BooleanSupplier;
import java.util.function.Consumer;
import java.util.function.Supplier;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.Context;
import org.bytedeco.pytorch.global.torch;

/** These are the global settings of torch that change bits, as Python had them at an export. */
final class PythonsSettings {
  /** The first choice is torch's default. */
  private record Setting(List<?> choices, Supplier<Object> getter, Consumer<Object> setter) {}

  private static final Context CONTEXT = torch.globalContext();
  private static final Map<String, Setting> ALL =
      Map.of(
          "default_dtype",
          new Setting(
              List.of("float32", "float64", "float16", "bfloat16"),
              () -> Summary.nameOf(torch.get_default_dtype_as_scalartype().intern()),
              name ->
                  torch.set_default_dtype(torch.scalarTypeToTypeMeta(Literals.DTYPES.get(name)))),
          "deterministic",
          flag(
              false,
              CONTEXT::deterministicAlgorithms,
              on -> CONTEXT.setDeterministicAlgorithms(on, false)),
          "mkldnn",
          flag(true, CONTEXT::userEnabledMkldnn, CONTEXT::setUserEnabledMkldnn),
          "flash_attention",
          flag(true, CONTEXT::userEnabledFlashSDP, CONTEXT::setSDPUseFlash),
          "math_attention",
          flag(true, CONTEXT::userEnabledMathSDP, CONTEXT::setSDPUseMath),
          "matmul_precision",
          new Setting(
              List.of("highest", "high", "medium"),
              PythonsSettings::matmulPrecision,
              name -> CONTEXT.setFloat32MatmulPrecision((String) name)));

  private final Map<String, Object> values = new LinkedHashMap<>();

  /** A file without the field says nothing of them. In the field, what is left out is default. */
  PythonsSettings(Field described) {
    if (described.isNull()) {
      return;
    }
    ALL.forEach(
        (name, setting) -> {
          Field field = described.get(name);
          Object value = field.isNull() ? setting.choices().get(0) : Literals.read(field);
          field.require(setting.choices().contains(value), "must be one of " + setting.choices());
          values.put(name, value);
        });
    described.require(
        ALL.keySet().containsAll(described.json().getAsJsonObject().keySet()),
        "has one that this library does not know");
  }

  void require() {
    values.forEach(
        (name, value) -> {
          Object present = ALL.get(name).getter().get();
          if (!present.equals(value)) {
            throw new IllegalStateException(
                """
                This model was exported with torch's %s set to %s, and here it is %s, so this would \
                be another run than Python's. Call model.usePythonsSettings(), or export it with \
                this setting."""
                    .formatted(name, value, present));
          }
        });
  }

  void apply() {
    try (PointerScope scope = new PointerScope()) {
      values.forEach(
          (name, value) -> {
            if (!ALL.get(name).getter().get().equals(value)) {
              ALL.get(name).setter().accept(value);
            }
          });
    }
  }

  private static Setting flag(boolean byDefault, BooleanSupplier getter, Consumer<Boolean> setter) {
    return new Setting(
        List.of(byDefault, !byDefault), getter::getAsBoolean, on -> setter.accept((Boolean) on));
  }

  private static String matmulPrecision() {
    try {
      return Literals.lowerCase(CONTEXT.float32MatmulPrecision().intern());
    } catch (RuntimeException mixedUse) { // of this switch and of the newer ones
      return "set for single backends";
    }
  }
}
